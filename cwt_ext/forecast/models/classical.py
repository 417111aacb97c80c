"""What the baselines from other libraries share. They learn on the CPU, in double precision."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.windows import WindowLayout, Windows
from cwt_ext.forecast.models.base import Model
from cwt_ext.forecast.settings import Settings

Arrays = dict[str, np.ndarray]
Choice = dict[str, Any]

MOST_VALIDATION_WINDOWS = 2_048
_SEARCH_ROUNDS = 3


class Classical(Model):
    """All that it learns is plain arrays, which are saved as tensors."""

    module: ClassVar[str]

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__(settings, layout)
        self.arrays: Arrays = {}
        self.choice: Choice = {}

    @property
    def choices(self) -> dict[str, Any]:
        return dict(self.choice)

    @classmethod
    def library(cls) -> ModuleType:
        try:
            return importlib.import_module(cls.module)
        except ImportError as error:
            raise InputError(
                f"this model needs {cls.module.partition('.')[0]} ({error}); "
                'in a clone of cwt-ext, run: pip install ".[baselines]"'
            ) from None

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(values) for name, values in self.arrays.items()}

    def restore(self, tensors: dict[str, Tensor], choices: dict[str, Any]) -> None:
        self.choice = dict(choices)
        self.arrays = {name: values.numpy() for name, values in tensors.items()}
        # One forecast shows whether the arrays suit the layout.
        layout = self.layout
        rows = layout.window + layout.horizon
        inputs, targets = torch.zeros(rows, layout.channels), torch.zeros(rows, layout.targets)
        first = torch.zeros(rows, dtype=torch.long)
        blank = Windows(layout, inputs, targets, targets, first, first, targets, targets)
        self.forecast(blank, torch.tensor([layout.window - 1]))


def search(options: Mapping[str, Sequence[Any]], error: Callable[[Choice], float]) -> Choice:
    """Start from each option's first value, and change one option at a time while that helps."""
    errors: dict[tuple[Any, ...], float] = {}

    def remembered(choice: Choice) -> float:
        if (key := tuple(choice.values())) not in errors:
            errors[key] = float(np.nan_to_num(error(choice), nan=math.inf))
        return errors[key]

    best = {name: values[0] for name, values in options.items()}
    for name, values in [*options.items()] * _SEARCH_ROUNDS:
        best = min([best, *(best | {name: value} for value in values)], key=remembered)
    return best


def up_to(limit: int, *counts: int) -> list[int]:
    """The counts in order, each cut to `limit`, without repeats."""
    return list(dict.fromkeys(min(count, limit) for count in counts))


def read_together(wanted: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Group the columns that were read in the same rows: (those rows, the columns)."""
    groups: dict[bytes, list[int]] = {}
    for column, read in enumerate(np.isfinite(wanted).T):
        if read.any():
            groups.setdefault(read.tobytes(), []).append(column)
    return ((np.frombuffer(read, bool), columns) for read, columns in groups.items())


def as_array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()
