"""Empty rows that the reader lets pass, but that would decide a fit."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.forecast.data.schema import missing_share
from cwt_ext.forecast.data.split import TEST, TRAIN
from cwt_ext.tables import Table

_STRAY = 0.01  # of the times that have readings


def refuse_stray_dates(table: Table, parts: np.ndarray, split: Sequence[float | str]) -> None:
    """Shares count the empty rows up to a mistyped date too, which may then fill half a part."""
    times = table.frame.index
    if not isinstance(times, pd.DatetimeIndex) or isinstance(split[0], str) or split[0] >= 1:
        return
    read = missing_share(table, [name for name in table.columns if name not in table.keys]) < 1
    if read.all() or len(seen := times[read].unique().sort_values()) < 3:
        return
    at = int((seen[1:] - seen[:-1]).argmax())
    part, stray = (TRAIN, seen[: at + 1]) if at < len(seen) / 2 else (TEST, seen[at + 1 :])
    rows = times[parts == part].unique()
    empty = (rows > seen[at]) & (rows < seen[at + 1])
    if len(stray) <= max(1, _STRAY * len(seen)) and empty.mean() > 0.5:
        raise InputError(
            f"a gap from {seen[at]} to {seen[at + 1]} parts {counted(len(stray), 'reading')} from "
            f"the rest, and leaves most {'test' if part == TEST else 'training'} rows empty; "
            "correct or remove stray dates, or if they are right give `split` as dates"
        )


def refuse_absent_zeros(table: Table, targets: Sequence[str]) -> None:
    """A column of ones among others may be a status, so the reader does not ask about it."""
    for name in filter(table.columns.__contains__, () if table.spec.absent else targets):
        absent = pd.isna(values := table.columns[name])
        if 0 < absent.mean() < 1 and (values[~absent] == 1).all():
            raise InputError(
                f"the target {name!r} is 1 wherever it has a reading; pass `absent='zero'` if "
                "times with no row had none, or else `absent='missing'`"
            )
