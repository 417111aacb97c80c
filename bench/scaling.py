"""The forecaster's training step on the ranks that this is started with.

    python bench/scaling.py
    torchrun --nproc-per-node=2 bench/scaling.py

The batch is global, so the rows of two such runs compare directly. `all-reduce` is the exchange
of one gradient with nothing else going on; docs/clusters.md shows how to plan with it.
"""

import argparse
import statistics
import time
from contextlib import suppress

import torch

from cwt_ext.forecast import Forecaster
from cwt_ext.forecast.data import simulated
from cwt_ext.forecast.training.ranks import Ranks, joined
from cwt_ext.forecast.training.run import TrainingRun
from cwt_ext.forecast.training.state import TrainingState

CASES = {  # name: settings, and the steps to time
    "default": ({}, 200),
    "batch 512": ({"batch_size": 512}, 40),
    "batch 512, 192 units": ({"batch_size": 512, "hidden": 192}, 10),
}
WARM_UP_STEPS = 4
STEPS_PER_SAMPLE = 2


class Timed(Exception):
    pass


class TimedRun(TrainingRun):
    """Ends a fit once it has timed enough steps."""

    def __init__(self, ranks: Ranks, steps: int) -> None:
        super().__init__(ranks)
        self.steps = steps
        self.times: list[float] = []

    def after_step(self, state: TrainingState) -> None:
        super().after_step(state)
        self.gradient = state.weights
        if state.step >= WARM_UP_STEPS and state.step % STEPS_PER_SAMPLE == 0:
            self.times.append(now(state.weights.device))
        if state.step == WARM_UP_STEPS + self.steps:
            raise Timed

    @property
    def step_seconds(self) -> float:
        samples = [b - a for a, b in zip(self.times, self.times[1:], strict=False)]
        return statistics.median(samples) / STEPS_PER_SAMPLE


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def all_reduce_seconds(ranks: Ranks, like: torch.Tensor) -> float:
    values, samples = torch.zeros_like(like), []
    for _ in range(50):
        start = now(like.device)
        ranks.all_reduce(values)
        samples.append(now(like.device) - start)
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="float32")
    options = vars(parser.parse_args())
    table = simulated.simulate_grate_cooler(rows=20_000)
    with joined(options["device"]) as ranks:
        lines = [
            f"ranks: {ranks.size}, threads each: {torch.get_num_threads()}",
            f"{'case':22}{'gradient kB':>12}{'step ms':>10}{'all-reduce ms':>15}",
        ]
        for name, (settings, steps) in CASES.items():
            run = TimedRun(ranks, steps)
            with suppress(Timed):
                Forecaster(48, patience=100, **settings, **options).fit(
                    table, simulated.TARGET, run=run
                )
            exchange = all_reduce_seconds(ranks, run.gradient)
            lines.append(
                f"{name:22}{run.gradient.nbytes / 1e3:12.0f}{run.step_seconds * 1e3:10.2f}"
                f"{exchange * 1e3:15.2f}"
            )
        if ranks.is_rank_zero:
            print(*lines, sep="\n")


if __name__ == "__main__":
    main()
