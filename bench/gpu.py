"""The default layer on a GPU against cuDNN, with each of the paths that `auto` chooses among.

    python bench/gpu.py [TABLE ...] [--out results.jsonl] [--seconds 300]

Each time is the median of bursts in which the contenders take turns, and includes the host's share.
Float32 keeps torch's default, TF32. The `cpu` table times this machine's cores instead.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from workloads import CLOCKWORKS, SHAPES, Clockwork

import cwt_ext
from cwt_ext.backends import autotune
from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import Call, LayerConfig

TURNS, BURST_SECONDS = 5, 0.01
CASE_SECONDS = 60  # after which a case is taken to hang
TOLERANCES = {"float32": 0.02, "float16": 0.02, "bfloat16": 0.1}

Step = Callable[[], list[Tensor]]
Row = dict[str, Any]


class Case(NamedTuple):
    mode: str  # training, inference, graph (a training step, replayed) or profile
    dtype: str
    clockwork: Clockwork
    shape: tuple[int, ...]  # steps, batch, inputs, units
    threads: int = 0  # on the CPU, if not zero
    cell: str = "LSTM"


def cases(modes: list, dtypes: list, clockworks: list, shapes: list) -> list[Case]:
    return [Case(m, d, c, s) for s, m, d, c in product(shapes, modes, dtypes, clockworks)]


# cuDNN has its persistent kernel only where inputs and units are both multiples of 128.
SQUARE = [(100, 64, units, units) for units in (256, 512, 1024, 2048)]
MAIN = [(48, 32, 12, 64), (1000, 8, 8, 128), *SQUARE[:3]]
OTHERS = [*SHAPES, (96, 1024, 16, 128), (1024, 16, 64, 768), (1024, 16, 768, 768), *SQUARE]
USUAL, RESET = ["float32", "float16"], CLOCKWORKS[:3]
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
TABLES = {
    "main": cases(["training"], USUAL, RESET, MAIN),
    "shapes": cases(["training"], USUAL, CLOCKWORKS, [s for s in OTHERS if s not in MAIN]),
    "bfloat16": cases(["training"], ["bfloat16"], RESET, MAIN),
    "inference": cases(["inference"], USUAL, RESET, MAIN),
    "gru": [case._replace(cell="GRU") for case in cases(["training"], USUAL, RESET[:1], MAIN)],
    "graph": cases(["graph"], USUAL, RESET, MAIN[:3]),
    "profile": cases(["profile"], USUAL, RESET[1:], [MAIN[0], MAIN[-1]]),
    "cpu": [
        case._replace(threads=threads)
        for case in cases(["training", "inference"], USUAL[:1], RESET[:2], SHAPES[1:7])
        for threads in sorted({min(4, CORES), CORES})
    ],
}


def contenders(case: Case, device: torch.device) -> dict[str, Step]:
    steps, batch, inputs, units = case.shape
    like: dict[str, Any] = {"device": device, "dtype": getattr(torch, case.dtype)}
    training = case.mode != "inference"
    input = torch.randn(steps, batch, inputs, **like, requires_grad=training)
    grad_output = torch.randn(steps, batch, units, **like) / 16
    theirs = getattr(nn, case.cell)(inputs, units, **like)
    periods, dormant = case.clockwork.periods, case.clockwork.dormant
    if case.cell == "LSTM":
        ours = cwt_ext.CWTLSTM(inputs, units, periods=periods, dormant=dormant, **like)
        config = ours.design
    else:
        ours = cwt_ext.GRU(inputs, units, **like)
        config = LayerConfig("gru", periods, (units,), True, True, 1)
    call = Call(config, input, None, None, None, [*ours.parameters()], 0)

    def step_of(layer: nn.Module, run: Callable[[], Any]) -> Step:
        leaves = [input, *layer.parameters()]

        def step() -> list[Tensor]:
            output = run()[0]
            return [output, *(torch.autograd.grad(output, leaves, grad_output) if training else ())]

        return step

    found = {"torch": step_of(theirs, lambda: theirs(input))}
    found["auto"] = step_of(ours, lambda: ours(input))
    if not case.threads:  # these go without the module's few microseconds
        on_tensor_cores = "mma" in cuda.kernels().methods(config, like["dtype"], device)
        for path in ("stock", "padded", "plain", "mma")[: 3 + on_tensor_cores]:
            found[path] = step_of(ours, lambda path=path: autotune.run(path, call))
    return found


def replayed(step: Step) -> Step:
    """Call this on a side stream, on which the step has already run."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = [result.detach() for result in step()]
    return lambda: graph.replay() or results


def seconds_each(step: Step, calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def kernel_times(step: Step, device: torch.device) -> list[tuple[str, float]]:
    """Each launch of one step, in order, with its microseconds."""
    with torch.profiler.profile() as profiler:
        seconds_each(step, 1, device)
    launches = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    launches.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in launches]


def measure(case: Case, device: torch.device) -> Row:
    """Check each contender against `stock`, and time those that pass."""
    torch.manual_seed(0)
    torch.set_num_threads(case.threads or 1)
    known, errors, steps, expected = autotune.decisions(), {}, {}, None
    side = torch.cuda.stream(torch.cuda.Stream()) if case.mode == "graph" else nullcontext()
    with side, torch.set_grad_enabled(case.mode != "inference"):
        found = contenders(case, device)
        for name in sorted(found, key=lambda name: name != "stock"):
            try:
                step = found[name]
                step()
                step = replayed(step) if case.mode == "graph" else step
                results = [result.detach().float() for result in step()]
                expected = results if name == "stock" else expected
                pairs = zip(results, expected, strict=True) if expected and name != "torch" else ()
                for ours, theirs in pairs:
                    error = (ours - theirs).norm() / theirs.norm()
                    if not error < TOLERANCES[case.dtype]:
                        raise RuntimeError(f"off stock by {error:.2g}")
                steps[name] = step
            except RuntimeError as error:
                errors[name] = str(error)
        calls = {n: int(BURST_SECONDS / seconds_each(s, 2, device)) + 1 for n, s in steps.items()}
        times = defaultdict(list)
        for _, name in product(range(TURNS), steps):
            times[name].append(seconds_each(steps[name], calls[name], device) * 1e3)
        row: Row = {"ms": {name: median(each) for name, each in times.items()}, "errors": errors}
        if case.mode == "profile":
            ours = [name for name in autotune.NATIVE if name in steps]
            row["kernels"] = {name: kernel_times(steps[name], device) for name in ours}
    row["chosen"] = [d.path for shape, d in autotune.decisions().items() if shape not in known]
    errors |= {f"check of {path}": fault for (_, path), fault in autotune.faults().items()}
    return row


def in_a_worker(case: Case) -> Row:
    autotune._decisions.clear()  # so that each row says what was chosen for it
    return measure(case, torch.device("cpu" if case.threads else "cuda"))


def rows_of(todo: list[Case], seconds: float, work: Callable = in_a_worker) -> Iterator[Row]:
    """Measure in a process that is replaced after any error, since a fault spoils the device."""
    end, pool = time.monotonic() + seconds, None
    for case in todo:
        pool = pool or multiprocessing.get_context("spawn").Pool(1)
        try:
            patience = min(CASE_SECONDS, end - time.monotonic())
            row = pool.apply_async(work, [case]).get(patience)
        except Exception as error:
            if time.monotonic() >= end:
                break
            row = {"ms": {}, "errors": {"case": repr(error)}, "chosen": []}
            pool.terminate()
            pool = None
        yield case._asdict() | {"clockwork": str(case.clockwork)} | row
    if pool:
        pool.terminate()


def group_of(row: Row) -> str:
    place = f"{row['threads']} threads" if row["threads"] else row["dtype"]
    layer = row["clockwork"] if row["cell"] == "LSTM" else row["cell"]
    return f"{row['mode']:10}{place:11}{layer:19}"


def line_of(row: Row) -> str:
    times = "  ".join(f"{name} {ms:.3f}" for name, ms in row["ms"].items())
    errors = "".join(f"\n  FAILED {name}: {why[:300]}" for name, why in row["errors"].items())
    return f"{group_of(row)}{tuple(row['shape'])!s:23}{''.join(row['chosen']):7}{times}{errors}"


def summary(rows: list[Row]) -> list[str]:
    gains = defaultdict(list)
    for row in rows:
        if {"torch", "auto"} <= row["ms"].keys():
            gains[group_of(row)].append(row["ms"]["torch"] / row["ms"]["auto"])
    return [
        f"{group}{geometric_mean(each):5.2f}× ({min(each):.2f} to {max(each):.2f} over {len(each)})"
        for group, each in gains.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default, main")
    parser.add_argument("--out", type=Path, default=os.devnull, help="gets each row as it is made")
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
    options = parser.parse_args()
    tables = options.tables or ["main"]
    if unknown := {*tables} - {*TABLES}:
        parser.error(f"there is no table {unknown.pop()!r}")
    on_gpu = tables != ["cpu"]
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    todo, rows = [case for table in tables for case in TABLES[table]], []
    with options.out.open("w") as out:
        for row in rows_of(todo, options.seconds):
            rows.append(row)
            print(json.dumps(row), file=out, flush=True)
            print(line_of(row), flush=True)
    place = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"\n{place}, torch {torch.__version__}: auto's speed-up on nn.LSTM, geometric mean")
    print(*summary(rows), f"{len(rows)} of {len(todo)} cases ran", sep="\n")
    sys.exit(len(rows) < len(todo) or any(row["errors"] for row in rows))


if __name__ == "__main__":
    main()
