"""Does skipping pay? Clockwork layers against a narrower dense layer that takes the same time.

Each series is forecast from its own past, through a short and a long window. The adding problem
and a character model need no file. Every layer takes the learning rate that suits it on validation
data, and is then scored on test data with several seeds. Run it again to resume.

    python examples/skipping.py --series vic_electricity.csv Demand 48 --out skipping
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import pandas as pd
import torch
from torch import nn

from cwt_ext import CWTLSTM

# Sized so that a training step takes about as long as with 48 dense units; see the "time" column.
LAYERS = {
    "dense": {"periods": (1,), "group_sizes": (48,)},
    "1,2,1 reset": {"periods": (1, 2, 1), "group_sizes": (20, 24, 20)},
    "1,8 hold": {"periods": (1, 8), "group_sizes": (32, 64), "dormant": "hold"},
    "1,2,4,8 hold": {"periods": (1, 2, 4, 8), "group_sizes": (24,) * 4, "dormant": "hold"},
    "1,4,16 hold": {"periods": (1, 4, 16), "group_sizes": (16, 48, 64), "dormant": "hold"},
    "dense on patches": {"periods": (1,), "group_sizes": (104,), "patch": 4},
}
WINDOWS = (48, 384)
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
BATCH, SCORED = 32, 1024
PARTS = {"train": (0.0, 0.7), "validation": (0.7, 0.8), "test": (0.8, 1.0)}


@dataclass(frozen=True)
class Task:
    name: str
    draw: Callable  # (part, count, generator) -> inputs, wanted
    inputs: int
    outputs: int
    updates: int
    is_text: bool = False  # a class at every step, scored in bits; else numbers at the last, by MSE


def stretches(values, part, before, after, count, generator):
    """Random stretches whose last `after` values lie in `part` alone."""
    first, last = (round(share * len(values)) for share in PARTS[part])
    starts = torch.randint(max(first, before), last - after + 1, (count, 1), generator=generator)
    return values[starts + torch.arange(-before, after)]


def forecasting(file, column, horizon, window):
    values = torch.tensor(pd.read_csv(file)[column].ffill().dropna().to_numpy("float32"))
    values = values / values[: round(PARTS["train"][1] * len(values))].std()

    def draw(part, count, generator):
        rows = stretches(values, part, window, horizon, count, generator)
        rows = rows - rows[:, :window].mean(dim=1, keepdim=True)
        return rows[:, :window, None], rows[:, window:]

    return Task(f"{Path(file).stem} {column} +{horizon} from {window}", draw, 1, horizon, 600)


def adding(length=48):
    """The sum of two marked numbers, one in each half (Hochreiter and Schmidhuber, 1997)."""

    def draw(part, count, generator):
        numbers = torch.rand(count, length, generator=generator)
        places = torch.randint(length // 2, (count, 2), generator=generator)
        marks = torch.zeros(count, length).scatter(1, places + torch.tensor([0, length // 2]), 1.0)
        return torch.stack([numbers, marks], dim=2), (numbers * marks).sum(dim=1, keepdim=True)

    return Task("adding", draw, 2, 1, 2000)


def characters(length=64):
    """The next character of Python's language reference, without the lines that it repeats."""
    lines = dict.fromkeys(line.strip() for topic in topics.values() for line in topic.splitlines())
    text = torch.tensor(list("\n".join(lines).lower().encode("ascii", "ignore")))
    alphabet, codes = text.unique(return_inverse=True)

    def draw(part, count, generator):
        rows = stretches(codes, part, 1, length, count, generator)
        return rows[:, :-1], rows[:, 1:]

    return Task("characters", draw, 16, len(alphabet), 1000, is_text=True)


class Network(nn.Module):
    """One layer and a linear head. With `patch`, the layer reads that many steps at once."""

    def __init__(self, task, patch=1, **clock):
        super().__init__()
        hidden = sum(clock["group_sizes"])
        self.embedding = nn.Embedding(task.outputs, task.inputs) if task.is_text else None
        self.layer = CWTLSTM(task.inputs * patch, hidden, batch_first=True, **clock)
        self.head = nn.Linear(hidden, task.outputs)
        nn.init.constant_(self.layer.bias_hh_l0.chunk(4)[1], 1.0)  # the usual open forget gate

    def loss(self, inputs, wanted):
        if self.embedding:
            logits = self.head(self.layer(self.embedding(inputs))[0])
            return nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten()) / math.log(2)
        _, (last, _) = self.layer(inputs.reshape(len(inputs), -1, self.layer.input_size))
        return nn.functional.mse_loss(self.head(last[0]), wanted)


def train(task, layer, rate, seed, updates):
    torch.manual_seed(seed)
    network, batches = Network(task, **LAYERS[layer]), torch.Generator().manual_seed(seed)
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    began = time.process_time()
    for update in range(updates):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * update / updates)) / 2
        optimiser.zero_grad()
        network.loss(*task.draw("train", BATCH, batches)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
    result = {"seconds": time.process_time() - began}
    with torch.no_grad():
        for number, part in enumerate(("validation", "test"), start=1_000_000):
            same_for_all = torch.Generator().manual_seed(number)
            result[part] = network.loss(*task.draw(part, SCORED, same_for_all)).item()
    return result


def best_rate(error_at):
    """Walk along RATES from the middle, for as long as a neighbour is better."""
    place = len(RATES) // 2
    while True:
        near = [step for step in (place, place - 1, place + 1) if 0 <= step < len(RATES)]
        best = min(near, key=lambda step: error_at(RATES[step]))
        if best == place:
            return RATES[place]
        place = best


def trials(task, layer, seeds, updates, cache):
    """One result for each seed, at the rate that validation chose with the first."""

    def trial(rate, seed):
        path = cache / f"{task.name}, {layer}, {updates} updates, rate {rate}, seed {seed}.json"
        if not path.exists():
            path.write_text(json.dumps(train(task, layer, rate, seed, updates)))
        return json.loads(path.read_text())

    rate = best_rate(lambda rate: trial(rate, 0)["validation"])
    names = {"task": task.name, "layer": layer, "lr": rate}
    return [names | {"seed": seed} | trial(rate, seed) for seed in range(seeds)]


def summary(runs):
    """Each layer's test error over the seeds, and its error and time as multiples of dense's."""
    table = runs.groupby(["task", "layer", "lr"], sort=False).agg(
        test=("test", "mean"), sd=("test", "std"), seconds=("seconds", "mean")
    )
    dense = table.xs("dense", level="layer").droplevel("lr")
    return table.assign(
        error=table["test"].div(dense["test"], level="task"),
        time=table["seconds"].div(dense["seconds"], level="task"),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--series", nargs=3, action="append", default=[], metavar=("CSV", "COLUMN", "HORIZON")
    )
    parser.add_argument("--out", type=Path, default=Path("skipping"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, help="in place of each task's own number")
    options = parser.parse_args(arguments)

    tasks = [
        forecasting(file, column, int(horizon), window)
        for file, column, horizon in options.series
        for window in WINDOWS
    ]
    cache = options.out / "trials"
    cache.mkdir(parents=True, exist_ok=True)
    runs = pd.DataFrame(
        row
        for task in [adding(), characters(), *tasks]
        for layer, shape in LAYERS.items()
        if not (task.is_text and "patch" in shape)  # a patch would hold the answer
        for row in trials(task, layer, options.seeds, options.updates or task.updates, cache)
    )
    runs.to_csv(options.out / "skipping.csv", index=False)
    print(summary(runs).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
