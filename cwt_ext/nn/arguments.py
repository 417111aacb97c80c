"""Checks of the layers' constructor arguments. Errors have the types that `nn.LSTM` gives them."""

import numbers
import warnings
from collections.abc import Iterable

from cwt_ext.nn.clock import MAX_TIME


def check_size(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} should be of type int, got: {type(value).__name__}")
    if value <= 0:
        raise ValueError(f"{name} must be greater than zero")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} should be of type bool, got: {type(value).__name__}")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_dropout(dropout: float, num_layers: int) -> None:
    if not isinstance(dropout, numbers.Real) or isinstance(dropout, bool) or not 0 <= dropout <= 1:
        raise ValueError(f"dropout should be a number in range [0, 1], got {dropout!r}")
    if dropout > 0 and num_layers == 1:
        warnings.warn(
            "dropout acts between layers, so non-zero dropout expects num_layers greater than 1, "
            f"but got dropout={dropout} and num_layers=1",
            stacklevel=4,
        )


def split_groups(
    hidden_size: int, periods: Iterable[int], group_sizes: Iterable[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the periods and the group sizes, which by default are as even as they can be."""
    periods = _positive_integers("periods", periods)
    if group_sizes is None:
        size, extra = divmod(hidden_size, len(periods))
        if size == 0:
            raise ValueError(
                f"hidden_size={hidden_size} is too small for periods={periods}: "
                "each group needs at least one unit"
            )
        return periods, tuple(size + (group < extra) for group in range(len(periods)))

    sizes = _positive_integers("group_sizes", group_sizes)
    if len(sizes) != len(periods):
        raise ValueError(f"group_sizes={sizes} must have one entry for each of periods={periods}")
    if sum(sizes) != hidden_size:
        raise ValueError(f"group_sizes={sizes} must add up to hidden_size={hidden_size}")
    return periods, sizes


def _positive_integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    items = tuple(values) if isinstance(values, Iterable) else None
    if items is None or any(
        isinstance(item, bool) or not isinstance(item, numbers.Integral) for item in items
    ):
        raise TypeError(f"{name} should be a sequence of integers, got {values!r}")
    if not items or not all(0 < item < MAX_TIME for item in items):
        raise ValueError(f"{name} must be one or more positive integers below 2**61, got {items}")
    return tuple(map(int, items))
