"""Long tables: which column names the series."""

import re

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, quoted
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.values import Values

_MOST_REPEATS = 0.25
_SERIES_NAME = re.compile(
    r"(?i)(?:tag|var(?:iable)?|sensor|signal|channel|point|param(?:eter)?|metric|series|device|meter"
    r"|site|station|turbine|messstelle|测点|位号|设备)[ _]?(?:name|id|path|名称)?|name|id"
)


def find_series(values: Values, ticks: np.ndarray, reading: Reading) -> str | None:
    """The column that tells apart rows with the same time, if many rows share one.

    Averaging such rows would blend different machines or sites, so without one this stops.
    """
    rising = (ticks[1:] > ticks[:-1]).all()
    repeats = 0 if rising else int(pd.Index(ticks).duplicated().sum())
    if repeats < max(3, _MOST_REPEATS * len(ticks)):
        if not (reading.model or reading.carried):
            _question_labels(values, ticks)
        return None
    copies = int(pd.DataFrame(values, copy=False).assign(**{"": ticks}).duplicated().sum())
    if repeats - copies < max(3, _MOST_REPEATS * len(ticks)):
        return None  # overlapping exports

    most_at_once = pd.Series(ticks).value_counts().iloc[0]
    found = []
    for name, column in values.items():
        codes, labels = pd.factorize(column)
        if (codes < 0).any() or (isinstance(column, np.ndarray) and (column % 1).any()):
            continue
        left = pd.MultiIndex.from_arrays([ticks, codes]).duplicated().sum() - copies
        if len(labels) <= min(2 * most_at_once, len(ticks) / 2) and left <= len(ticks) / 100:
            found.append(name)
    labelled = [name for name in found if isinstance(values[name], pd.Categorical)]
    if labelled and len(values) > 1 and not reading.model:
        reading.note(f"Rows share times, so {labelled[0]!r} is taken to name the series.")
        return labelled[0]
    if reading.option("resample") and not found:
        return None
    hint = f" (perhaps {quoted(found)})" if found else ""
    raise InputError(
        f"{repeats:,} of {len(ticks):,} rows repeat a time with other readings. Name the column "
        f"that tells series apart with --series{hint}, add the time of day with --time, or "
        "average the rows with --resample."
    )


def _question_labels(values: Values, ticks: np.ndarray) -> None:
    """A historian stamps each tag with its own times, so series may take turns and share none."""
    for name, column in values.items():
        if isinstance(column, pd.Categorical) and 1 < len(column.categories) <= len(column) / 10:
            codes = column.codes
            in_time = np.count_nonzero(np.diff(codes[np.argsort(ticks, kind="stable")]))
            one_after_another = np.count_nonzero(np.diff(codes)) < len(column.categories)
            if in_time > len(codes) / 10 and (one_after_another or _SERIES_NAME.fullmatch(name)):
                raise InputError(
                    f"Rows take turns between {quoted(column.categories, 3)} in {name!r}. If these "
                    f"are separate series, pass --series {name!r}; if not, --series none."
                )
