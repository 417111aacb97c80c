"""A training step on a GPU: our kernels against cuDNN and the cascade.

    python bench/gpu.py

Each time is the median of bursts in which the contenders take turns, and includes the host's share.
cuDNN keeps torch's default, TF32, for float32.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from workloads import CLOCKWORKS, SHAPES, Clockwork

from cwt_ext import CWTLSTM
from cwt_ext.backends import auto_backend

GPU_SHAPES = [*SHAPES, (96, 1024, 16, 128), (1024, 16, 64, 768)]
TARGETS = {(1,): 1.0, (1, 2, 1): 1.5, (1, 2, 4, 8): 2.0}  # over cuDNN, where weights fit on chip
TURNS = 7
BURST_SECONDS = 0.015

Step = Callable[[], list[Tensor]]


class Row(NamedTuple):
    cudnn: float
    cascade: float
    native: float
    on_chip: bool


def training_step(layer: nn.Module, input: Tensor, grad_outputs: Tensor) -> Step:
    leaves = [input, *layer.to(input).parameters()]

    def step() -> list[Tensor]:
        output = layer(input)[0]
        return [output, *torch.autograd.grad(output, leaves, grad_outputs)]

    return step


def seconds_each(step: Step, calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def measure(
    shape: tuple[int, ...], clockwork: Clockwork, dtype: torch.dtype, device: torch.device
) -> Row:
    length, batch, inputs, hidden = shape
    input = torch.randn(length, batch, inputs).to(device, dtype).requires_grad_()
    grad_outputs = (torch.randn(length, batch, hidden) / 16).to(input)
    options = {"periods": clockwork.periods, "dormant": clockwork.dormant}
    ours = CWTLSTM(inputs, hidden, **options, backend="native")
    cascade = CWTLSTM(inputs, hidden, **options, backend="stock")
    cascade.load_state_dict(ours.state_dict())
    layers = nn.LSTM(inputs, hidden), cascade, ours
    steps = [training_step(layer, input, grad_outputs) for layer in layers]

    _, expected, found = (step() for step in steps)
    for mine, theirs in zip(found, expected, strict=True):
        error = (mine - theirs).float().norm() / theirs.float().norm()
        assert error < 0.02, f"{shape} {clockwork} {dtype}: off the cascade by {error:.2g}"

    calls = [max(1, int(BURST_SECONDS / seconds_each(step, 3, device))) for step in steps]
    turns = [
        [seconds_each(step, count, device) for step, count in zip(steps, calls, strict=True)]
        for _ in range(TURNS)
    ]
    on_chip = auto_backend(device, ours.design, dtype).backend == "native"
    return Row(*map(median, zip(*turns, strict=True)), on_chip)


def summary(rows: list[Row], on_chip: bool) -> str:
    chosen = [row for row in rows if row.on_chip == on_chip]
    if not chosen:
        return f"{0:7}{'':32}"
    cudnn = [row.cudnn / row.native for row in chosen]
    cascade = [row.cascade / row.native for row in chosen]
    cells = (f"{geometric_mean(each):.2f} ({min(each):.2f})" for each in (cudnn, cascade))
    return f"{len(chosen):7}" + "".join(f"{cell:>16}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shapes", type=int, help="time only this many of the shapes")
    options = parser.parse_args()
    torch.manual_seed(0)

    groups: dict[tuple[Clockwork, str], list[Row]] = defaultdict(list)
    print(f"{'ms a step':52}{'cuDNN':>9}{'cascade':>9}{'native':>9}  on chip")
    for dtype in ("float32", "float16"):
        for clockwork in CLOCKWORKS:
            for shape in GPU_SHAPES[: options.shapes]:
                row = measure(shape, clockwork, getattr(torch, dtype), options.device)
                groups[clockwork, dtype].append(row)
                times = "".join(f"{seconds * 1e3:9.3f}" for seconds in row[:3])
                print(f"{dtype:9}{clockwork!s:21}{shape!s:22}{times}  {row.on_chip}", flush=True)

    on_gpu = options.device.type == "cuda"
    name = torch.cuda.get_device_name(options.device) if on_gpu else options.device
    print(f"\n{name}, torch {torch.__version__}: native's speed-up, geometric mean (least)")
    rivals = f"{'vs cuDNN':>16}{'vs cascade':>16}"
    print(f"{'':29}{'target':>6}  on chip{rivals}  | others{rivals}")
    for (clockwork, dtype), rows in groups.items():
        title = f"{dtype:9}{clockwork!s:20}{TARGETS[clockwork.periods]:6.1f}"
        print(f"{title}  {summary(rows, True)}  |{summary(rows, False)}")


if __name__ == "__main__":
    main()
