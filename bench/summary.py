"""Turns the CPU benchmark's samples into Markdown tables of ratios, and a chart."""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median

import torch
from contenders import ERRORS, ONNXRUNTIME, PRECISIONS, TORCH, TORCH_FLOAT32, Contender
from workloads import CLOCKWORKS, DENSE, Clockwork, Workload, share_of_work

from cwt_ext.backends.native.cpu import instruction_set

SAMPLES: dict[Workload, dict[Contender, list[float]]] = defaultdict(lambda: defaultdict(list))


def record(workload: Workload, contender: Contender, seconds: Sequence[float]) -> None:
    SAMPLES[workload][contender] += seconds


def seconds(workload: Workload, contender: Contender) -> float | None:
    samples = SAMPLES[workload].get(contender)
    return median(samples) if samples else None


def speed_up(workload: Workload, clockwork: Clockwork, rival: Contender) -> float | None:
    theirs, ours = seconds(workload, rival), seconds(workload, Contender("native", clockwork))
    return theirs / ours if theirs and ours else None


def fma_peak() -> float:
    """In GFLOP/s, on torch's number of threads and the kernels' width of vector."""
    width = {"avx512": 64, "avx2": 32}.get(instruction_set().partition("_")[0], 16)
    flags = "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.cpp"), f"{folder}/fma_peak"
        compiler = os.environ.get("CXX", "c++")
        subprocess.check_call([compiler, *flags, f"-DVECTOR_BYTES={width}", source, "-o", program])
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value < 3 else f"{value:.1f}"


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _table(workloads: list[Workload], peak: float) -> Iterator[str]:
    columns = {str(clockwork): (clockwork, TORCH) for clockwork in CLOCKWORKS}
    columns |= {"(1,) vs onnxruntime": (DENSE, ONNXRUNTIME)}
    for clockwork in CLOCKWORKS[1:]:
        columns[f"{clockwork} vs cascade"] = clockwork, Contender("cascade", clockwork)
    columns["(1, 2, 1) vs reference"] = CLOCKWORKS[1], Contender("reference", CLOCKWORKS[1])
    for clockwork in CLOCKWORKS:
        columns[f"{clockwork} vs float32 torch"] = clockwork, TORCH_FLOAT32
    columns["(1,) vs our float32"] = DENSE, Contender("native", dtype=torch.float32)
    ratios = {name: [speed_up(each, *pair) for each in workloads] for name, pair in columns.items()}
    ratios = {name: column for name, column in ratios.items() if any(column)}
    plain = workloads[0].table != "corners"

    yield _line("(steps, batch, inputs, units)", "torch, ms", *ratios, *["(1,) of peak"] * plain)
    yield _line("---", *["---:"] * (len(ratios) + 1 + plain))
    for row, workload in enumerate(workloads):
        theirs, dense = seconds(workload, TORCH), seconds(workload, Contender("native"))
        cells = [f"{theirs * 1e3:.3g}" if theirs else ""]
        cells += [_ratio(column[row]) for column in ratios.values()]
        if plain and dense:
            cells.append(f"{workload.dense_flops / dense / 1e9 / peak:.0%}")
        yield _line(workload, *cells)
    for name, combine in (("**geometric mean**", geometric_mean), ("least", min)) if plain else ():
        cells = [_ratio(combine(filter(None, column))) for column in ratios.values()]
        yield _line(name, "", *cells, "")


def _frozen_table(workloads: list[Workload]) -> Iterator[str]:
    """Each precision against the fastest rival that is at least as precise."""
    names = [str(dtype).removeprefix("torch.") for dtype in PRECISIONS]
    titles = [f"{name}{what}" for name in names for what in (", µs", " gain", " error")]
    yield _line("(steps, batch, inputs, units)", *titles)
    yield _line("---", *["---:"] * len(titles))
    gains: list[list[float]] = [[] for _ in PRECISIONS]
    for workload in workloads:
        times = {each: median(samples) for each, samples in SAMPLES[workload].items()}
        cells = []
        for index, dtype in enumerate(PRECISIONS):
            ours, allowed = Contender("frozen", dtype=dtype), PRECISIONS[: index + 1]
            rivals = [each for each in times if each.name != "frozen" and each.dtype in allowed]
            fastest = min(rivals, key=times.__getitem__)
            gains[index].append(times[fastest] / times[ours])
            errors = [ERRORS[workload, each] for each in rivals if each.dtype == dtype]
            error = f"{ERRORS[workload, ours]:.2%}" + (f" ({min(errors):.2%})" if errors else "")
            cells += [f"{times[ours] * 1e6:,.0f}", f"{_ratio(gains[index][-1])} ({fastest})", error]
        yield _line(workload, *cells)
    for name, combine in (("**geometric mean**", geometric_mean), ("least", min)):
        yield _line(name, *[cell for column in gains for cell in ("", _ratio(combine(column)), "")])


def tables() -> Iterator[str]:
    peak = fma_peak()
    yield (
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {instruction_set()}, "
        f"FMA peak {peak:.0f} GFLOP/s. Speed-ups are over torch's own layer unless they say."
    )
    groups = defaultdict(list)
    for workload in SAMPLES:
        groups[f"{workload.table}, {workload.mode}"].append(workload)
    for title, workloads in groups.items():
        table = _frozen_table(workloads) if workloads[0].frozen else _table(workloads, peak)
        yield from ("", f"### {title}", "", *table)


def draw_chart(workloads: list[Workload], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, mode in zip(panels, ("training", "inference"), strict=True):
        for clockwork, marker in zip(CLOCKWORKS, "os^D", strict=True):
            chosen = [each for each in workloads if each.mode == mode]
            shares = [share_of_work(each, clockwork) for each in chosen]
            gains = [speed_up(each, clockwork, TORCH) for each in chosen]
            axes.plot(shares, gains, marker, alpha=0.8, label=str(clockwork))
        axes.plot([0.1, 1], [10, 1], ":", color="grey", label="skipping alone")
        axes.set(title=mode.capitalize(), xscale="log", yscale="log")
        axes.set_xlabel("Share of multiply-adds left after skipping")
        axes.set_xticks([0.1, 0.2, 0.5, 1], ["10%", "20%", "50%", "100%"])
        axes.set_yticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("Speed-up over nn.LSTM")
    panels[0].legend(frameon=False, fontsize="small", loc="lower left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
