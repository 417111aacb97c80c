"""What is timed on the CPU, table by table."""

import math
import random
from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True)
class Clockwork:
    periods: tuple[int, ...]
    dormant: Literal["reset", "hold"] = "reset"

    def __str__(self) -> str:
        return "(1,)" if self.periods == (1,) else f"{self.periods} {self.dormant}"


DENSE = Clockwork((1,))
CLOCKWORKS = [DENSE, Clockwork((1, 2, 1)), Clockwork((1, 2, 4, 8)), Clockwork((1, 2, 4, 8), "hold")]


@dataclass(frozen=True)
class Workload:
    table: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    label: str = ""
    training: bool = False
    layers: int = 1
    dropout: float = 0
    bidirectional: bool = False
    batch_first: bool = False
    packed: bool = False
    streaming: bool = False  # each call continues from the state of the last
    cell: Literal["lstm", "gru", "tanh"] = "lstm"
    dtype: torch.dtype = torch.float32
    autocast: bool = False  # to bfloat16
    frozen: bool = False
    compiled: bool = False
    threads: int | None = None
    input_gradient: bool = True
    last_step_loss: bool = False

    def __str__(self) -> str:
        return f"{self.label} {(self.steps, self.batch, self.inputs, self.hidden)}".strip()

    @property
    def mode(self) -> str:
        return "training" if self.training else "inference"

    @property
    def clockworks(self) -> list[Clockwork]:
        if self.frozen or self.cell == "gru":
            return [DENSE]
        if self.autocast:
            return [DENSE, CLOCKWORKS[2]]
        return CLOCKWORKS if self.cell == "lstm" else [DENSE, CLOCKWORKS[-1]]

    @property
    def dense_flops(self) -> int:
        """Of one layer's products, in one direction."""
        passes = 3 if self.training else 1
        gates = {"lstm": 4, "gru": 3, "tanh": 1}[self.cell]
        return (
            passes * 2 * gates * self.steps * self.batch * self.hidden * (self.inputs + self.hidden)
        )


def share_of_work(workload: Workload, clockwork: Clockwork) -> float:
    """The multiply-adds that skipping leaves, as a share of the dense layer's."""
    periods, hold = clockwork.periods, clockwork.dormant == "hold"
    units = workload.hidden / len(periods)
    work = 0.0
    for reader in periods:
        columns = workload.inputs / reader
        for source in (period for period in periods if period >= reader):
            if hold:  # a held source's term is reused until it fires again
                columns += units / source
            elif math.gcd(reader, source) == 1:
                columns += units / (reader * source)
        work += (4 if hold or reader == 1 else 3) * units * columns
    return work / (4 * workload.hidden * (workload.inputs + workload.hidden))


def _in_both_modes(workloads: list[Workload]) -> list[Workload]:
    return [replace(each, training=training) for training in (True, False) for each in workloads]


def _random_shape(choose: random.Random) -> tuple[int, ...]:
    """Log-uniform sizes, redrawn until a dense training step takes a fraction of a second."""
    while True:
        limits = ((2, 600), (1, 300), (1, 400), (5, 700))
        shape = [round(math.exp(choose.uniform(*map(math.log, pair)))) for pair in limits]
        if Workload("", *shape).dense_flops < 4e9:
            return tuple(shape)


SHAPES = [
    (48, 1, 12, 64),
    (48, 32, 12, 64),
    (24, 64, 4, 50),
    (48, 256, 12, 128),
    (168, 64, 32, 256),
    (1000, 8, 8, 128),
    (100, 64, 128, 512),
    (336, 1, 8, 256),
]
MAIN = _in_both_modes([Workload("main", *shape) for shape in SHAPES])
GRU = _in_both_modes([Workload("gru", *shape, cell="gru") for shape in SHAPES])
AUTOCAST = [Workload("autocast", *shape, training=True, autocast=True) for shape in SHAPES]

SERVING_SHAPES = [
    (1, 1, 12, 64),
    (1, 1, 256, 512),
    (1, 16, 64, 256),
    (48, 1, 12, 64),
    (100, 1, 80, 512),
    (48, 32, 12, 64),
    (48, 256, 12, 128),
    (168, 64, 32, 256),
    (100, 64, 128, 512),
    (35, 20, 650, 650),
]
FROZEN = [
    Workload("serving", *shape, streaming=shape[0] == 1, frozen=True) for shape in SERVING_SHAPES
]

_USUAL = Workload("corners", 48, 32, 20, 100)
CORNERS = [
    *_in_both_modes(
        [
            Workload("corners", 200, 1, 10, 100, "batch 1"),
            Workload("corners", 50, 4, 32, 700, "small batch, many units"),
            Workload("corners", 50, 16, 1500, 100, "wide input"),
            replace(_USUAL, label="3 layers", layers=3),
            replace(_USUAL, label="both directions", bidirectional=True),
            Workload("corners", 200, 1, 10, 100, "both directions at batch 1", bidirectional=True),
            replace(_USUAL, label="batch_first", batch_first=True),
            replace(_USUAL, label="packed rows", packed=True),
            replace(_USUAL, label="float64", dtype=torch.float64),
            Workload("corners", 100, 64, 64, 256, "bfloat16", dtype=torch.bfloat16),
            replace(_USUAL, label="ClockworkRNN, against nn.RNN", cell="tanh"),
            replace(_USUAL, label="torch.compile", compiled=True),
            replace(_USUAL, label="one thread", threads=1),
        ]
    ),
    replace(_USUAL, label="3 layers with dropout", training=True, layers=3, dropout=0.2),
    replace(_USUAL, label="no input gradient", training=True, input_gradient=False),
    Workload("corners", 5000, 8, 8, 64, "loss on the last step", True, last_step_loss=True),
    Workload("corners", 1, 1, 12, 64, "one streaming step", streaming=True),
    Workload("corners", 1, 1, 64, 512, "one streaming step", streaming=True),
]

_CHOOSE = random.Random(0)
RANDOM = _in_both_modes([Workload("random", *_random_shape(_CHOOSE)) for _ in range(24)])
RANDOM_FROZEN = [Workload("unseen", *_random_shape(_CHOOSE), frozen=True) for _ in range(12)]
