"""Which rows train, which validate and which test."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.settings import Settings
from cwt_ext.tables import Table

TRAIN, VALIDATION, TEST, UNUSED = range(4)


def split_rows(table: Table, split: Sequence[float | str], horizon: int) -> np.ndarray:
    """The part that each row is in.

    Series that have times are all cut at the same times, or one would train on what lies in
    another's future. Without times, each series is cut by itself.
    """
    index = table.frame.index
    if isinstance(index, pd.DatetimeIndex):
        times = index.unique().sort_values()
        cuts = _cuts(split, times, horizon)
        return np.searchsorted(cuts, times.get_indexer(index), side="right").astype(np.int8)
    parts = np.empty(len(index), np.int8)
    for span in table.spans.values():
        rows = np.arange(span.stop - span.start)
        parts[span] = np.searchsorted(_cuts(split, index[span], horizon), rows, side="right")
    return parts


def _cuts(split: Sequence[float | str], times: pd.Index, horizon: int) -> list[int]:
    """How many of `times` come before the validation rows, the test rows and the unused rows."""
    total = len(times)
    shown = ",".join(map(str, split))
    sizes = [part for part in split if not isinstance(part, str)]
    if len(split) in (2, 3) and not sizes:
        cuts = [_rows_before(str(date), times) for date in split]
    elif len(split) not in (2, 3) or len(sizes) < len(split):
        raise InputError(
            f"split {shown!r} must be the training and validation shares (0.7,0.1), their row "
            "counts (8640,2880), or the dates on which validation and test start"
        )
    elif all(0 < size < 1 for size in sizes):
        # Exact arithmetic: in floats 0.7 + 0.1 is less than 0.8, and would lose a row.
        shares = list(accumulate(Fraction(size).limit_denominator(10**6) for size in sizes))
        if shares[-1] > 1:
            raise InputError(f"the shares of split {shown} add up to more than 1")
        cuts = [math.floor(share * total) for share in shares]
        if split == Settings.split and cuts[1] - cuts[0] <= horizon <= cuts[0] // 4:
            cuts[0] = cuts[1] - 2 * horizon  # or a short table would have nothing to validate on
    elif all(size >= 1 and size % 1 == 0 for size in sizes):
        cuts = list(accumulate(map(int, sizes)))
        like_percent = cuts[-1] == 100 if len(cuts) == 3 else 70 <= cuts[-1] < 100
        if like_percent and total > 200:
            written = ",".join(f"{size / 100:g}" for size in sizes)
            raise InputError(f"split {shown} counts rows, of {total:,}; for shares write {written}")
        if cuts[-1] > total:
            raise InputError(f"split {shown} needs {cuts[-1]:,} rows; the table has {total:,}")
    else:
        raise InputError(f"split {shown} must be all shares between 0 and 1, or all row counts")
    cuts = [*cuts, total][:3]
    for name, start, stop in zip(
        ("training", "validation", "test"), [0, *cuts], cuts, strict=False
    ):
        if stop <= start:
            extent = f"{total:,} from {times[0]} to {times[-1]}"
            raise InputError(f"split {shown} leaves no {name} rows of the {extent}")
    return cuts


def _rows_before(date: str, times: pd.Index) -> int:
    if not isinstance(times, pd.DatetimeIndex):
        raise InputError(f"split names the date {date!r}, but the table has no times")
    try:
        moment = pd.to_datetime(date, format="ISO8601")
        if moment.tz is None:
            moment = moment.tz_localize(times.tz, ambiguous=True, nonexistent="shift_forward")
        return int((times < moment).sum())
    except (ValueError, TypeError):
        raise InputError(f"split: {date!r} is not a date like {times[0].isoformat()}") from None
