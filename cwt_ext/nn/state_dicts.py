"""The periods in a state dict's metadata. The same weights mean something else in other periods."""

from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

from cwt_ext.backends.types import LayerConfig


def record_periods(config: LayerConfig, metadata: dict[str, Any]) -> None:
    metadata.update(periods=list(config.periods), group_sizes=list(config.group_sizes))


def periods_match(
    config: LayerConfig, prefix: str, metadata: dict[str, Any], errors: list[str]
) -> bool:
    """Whether each unit keeps its period, as far as is recorded. If not, add to `errors`."""
    if "periods" not in metadata:
        return True
    periods, sizes = tuple(metadata["periods"]), tuple(metadata["group_sizes"])
    if _by_unit(periods, sizes) == _by_unit(config.periods, config.group_sizes):
        return True
    errors.append(
        f"{prefix}weight_hh_l0 was saved with periods={periods} and group_sizes={sizes}, but this "
        f"layer has periods={config.periods} and group_sizes={config.group_sizes}, so it would "
        "compute something else. To take the weights all the same, load dict(state_dict)."
    )
    return False


def _by_unit(periods: Iterable[int], sizes: Iterable[int]) -> list[int]:
    return list(chain.from_iterable(map(repeat, periods, sizes)))
