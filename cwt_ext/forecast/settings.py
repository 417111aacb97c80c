"""Every setting of a forecaster, checked once."""

import datetime
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from cwt_ext.errors import InputError

_WHOLE_NUMBERS = {
    "window": (1, 10_000),
    "horizon": (0, 2_000),
    "hidden": (1, 4_096),
    "members": (1, 64),
    "batch_size": (1, 1_000_000),
    "epochs": (1, 1_000_000),
    "patience": (1, 1_000_000),
    "seed": (0, 2**63 - 1),
    "season": (1, 10_000_000),
    "max_gap": (0, 10_000_000),
}
_CHOSEN_FROM_THE_TABLE = ("window", "season", "max_gap")


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `Forecaster`; docs/forecasting.md explains each."""

    # The task. None means chosen from the table.
    window: int | None = None
    horizon: int = 1
    split: Sequence[float | str] = (0.7, 0.1)
    origin_time: str | None = None
    season: int | None = None
    max_gap: int | None = None
    intervals: Sequence[float] = (0.8, 0.95)
    # The model.
    model: str = "cwtlstm"
    periods: Sequence[int] = (1, 2, 1)
    dormant: Literal["reset", "hold"] = "reset"
    hidden: int = 24
    members: int = 4
    linear: bool = True
    calendar: bool = True
    # Training.
    batch_size: int = 128
    lr: float = 0.02
    weight_decay: float = 0.03
    clip: float = 1.0
    epochs: int = 24
    patience: int = 4
    seed: int = 0
    device: str = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _whole(name, getattr(self, name), *limits)
            for name, limits in _WHOLE_NUMBERS.items()
            if getattr(self, name) is not None or name not in _CHOSEN_FROM_THE_TABLE
        }
        for name in ("lr", "weight_decay", "clip"):
            checked[name] = _not_negative(name, getattr(self, name))
        checked["periods"] = tuple(_whole("periods", p, 1, 10_000) for p in _items(self.periods))
        checked["intervals"] = tuple(
            sorted({_not_negative("intervals", level) for level in _items(self.intervals)})
        )
        checked["split"] = tuple(
            part if isinstance(part, str) else _number_if_one(str(part))
            for part in _items(self.split)
        )
        if self.origin_time is not None:
            checked["origin_time"] = _time_of_day(self.origin_time)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        if self.lr == 0:
            raise InputError("lr must be above 0")
        if not 1 <= len(self.periods) <= self.hidden:
            raise InputError(f"periods needs 1 to {self.hidden} entries, at most one a hidden unit")
        if not all(0 < level < 1 for level in self.intervals):
            raise InputError("intervals are shares between 0 and 1, such as 0.8,0.95")
        if self.dormant not in ("reset", "hold"):
            raise InputError(f"dormant must be 'reset' or 'hold', not {self.dormant!r}")
        if self.precision not in ("float32", "bfloat16"):
            raise InputError(f"precision must be 'float32' or 'bfloat16', not {self.precision!r}")

    @property
    def torch_device(self) -> torch.device:
        """`auto` is the GPU where there is one."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.device(self.device)
            torch.zeros(1, dtype=torch.float64, device=device).item()
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"device {self.device!r} cannot be used: {cause}") from None
        return device


def _items(value: Any) -> list[Any]:
    """A list from a sequence, one value, or text as typed on a command line: `1,2,1`."""
    if isinstance(value, str):
        return [_number_if_one(part.strip()) for part in value.split(",") if part.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def _number_if_one(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _whole(name: str, value: Any, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def _not_negative(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {value!r}")
    return float(value)


def _time_of_day(value: object) -> str:
    try:
        return datetime.time.fromisoformat(str(value).zfill(5)).isoformat()
    except ValueError:
        raise InputError(
            f"origin_time must be a time of day such as 05:00, not {value!r}"
        ) from None
