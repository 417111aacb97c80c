"""`accelerate` against torch's own layers on random shapes, and `resets=` against a loop of steps.

python bench/drop_in.py [shapes|resets]
"""

import copy
import math
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from cwt_ext import CWTLSTM, accelerate

TURNS = 3
BURST_SECONDS = 0.01
# (steps, environments, inputs, units), from small control tasks to Atari.
ROLLOUTS = [(128, 4, 64, 64), (128, 8, 64, 128), (64, 32, 128, 256), (128, 8, 512, 128)]
EPISODE_STEPS = 50


def speed_ups(rival: Callable[[], object], *ours: Callable[[], object]) -> list[float]:
    """Contenders take turns, so that drift hits them alike."""
    best = dict.fromkeys((rival, *ours), math.inf)
    for step in [*best] * TURNS:
        step()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < BURST_SECONDS or not calls:
            step()
            calls += 1
        best[step] = min(best[step], elapsed / calls)
    return [best[rival] / best[step] for step in ours]


def step(layer: nn.Module, x: Tensor, training: bool, **options: Tensor) -> None:
    with torch.set_grad_enabled(training):
        output = layer(x, **options)[0]
    if training:
        torch.autograd.grad(output, [*layer.parameters()], output)


def shapes(count: int = 24, seed: int = 0) -> None:
    print("| Layer | Training | Inference |\n| --- | --- | --- |")
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        choose, gains = random.Random(seed), {True: {}, False: {}}
        while len(gains[True]) < count:
            limits = (300, 300, 2000, 1200)
            shape = tuple(round(math.exp(choose.uniform(0, math.log(most)))) for most in limits)
            steps, batch, inputs, units = shape
            if steps * max(batch, 4) * units * (inputs + units) > 1e8:
                continue
            theirs, x = kind(inputs, units), torch.randn(steps, batch, inputs)
            layers = theirs, accelerate(copy.deepcopy(theirs))
            for training, found in gains.items():
                (found[shape],) = speed_ups(*(partial(step, each, x, training) for each in layers))
        cells = [
            f"{statistics.geometric_mean(found.values()):.2f}× "
            f"(least {min(found.values()):.2f}× at {min(found, key=found.get)})"
            for found in gains.values()
        ]
        print(f"| {kind.__name__} | {' | '.join(cells)} |", flush=True)


def loop_of_steps(layer: nn.LSTM, x: Tensor, resets: Tensor) -> None:
    h = c = x.new_zeros(1, x.shape[1], layer.hidden_size)
    outputs = []
    for row, kept in zip(x.split(1), (~resets).float()[..., None], strict=True):
        output, (h, c) = layer(row, (kept * h, kept * c))
        outputs.append(output)
    output = torch.cat(outputs)
    torch.autograd.grad(output, [*layer.parameters()], output)


def resets() -> None:
    print("| (steps, batch, inputs, units) | LSTM | CWTLSTM |\n| --- | ---: | ---: |")
    for shape in ROLLOUTS:
        torch.manual_seed(0)
        x, mask = torch.randn(shape[:3]), torch.rand(shape[:2]) < 1 / EPISODE_STEPS
        theirs = nn.LSTM(*shape[2:])
        layers = accelerate(copy.deepcopy(theirs)), CWTLSTM(*shape[2:])
        ours = [partial(step, layer, x, True, resets=mask) for layer in layers]
        gains = speed_ups(partial(loop_of_steps, theirs, x, mask), *ours)
        print(f"| {shape} | {gains[0]:.1f}× | {gains[1]:.1f}× |", flush=True)


if __name__ == "__main__":
    for table in sys.argv[1:] or ("shapes", "resets"):
        {"shapes": shapes, "resets": resets}[table]()
