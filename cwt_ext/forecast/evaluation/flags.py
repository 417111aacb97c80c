"""Flags as a column, and as a warning."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import ForecastWarning, quoted
from cwt_ext.forecast.data.dataset import Dataset

_MEANINGS = {
    "out_of_range": "outside the training range",
    "jump": "moved further than in any training window",
    "missing": "no recent reading",
    "frozen": "stuck at one value",
    "new_label": "a label that the training rows lack",
    "stale": "the table goes on long after this origin",
}
_MOST_NAMED = 6
_UNFLAGGED = pd.CategoricalDtype(pd.Index([""]))


def flag_labels(flags: dict[str, np.ndarray], origins: int) -> "pd.Categorical[Any]":
    """For each origin, its flags joined by `;`, or an empty text."""
    if not flags:
        return pd.Categorical.from_codes(np.zeros(origins, np.int8), dtype=_UNFLAGGED)
    names, marks = np.array(list(flags)), np.stack(list(flags.values()), axis=1)
    flagged = marks.any(axis=1)
    sets, numbers = np.unique(marks[flagged], axis=0, return_inverse=True)
    codes = np.zeros(origins, int)
    codes[flagged] = numbers.ravel() + 1
    labels = pd.Index(["", *(";".join(names[each]) for each in sets)])
    return pd.Categorical.from_codes(codes, dtype=pd.CategoricalDtype(labels))


def warn(data: Dataset, flags: dict[str, np.ndarray], remarks: list[str]) -> None:
    """One warning for all that is doubtful about a call of `predict`, at the line that made it."""
    named = []
    for flag, rows in list(flags.items())[:_MOST_NAMED]:
        kind, _, column = flag.partition(":")
        share = f" ({rows.sum():,} of {len(rows):,} origins)" if len(rows) > 1 else ""
        labels = f", {quoted(data.new_labels(column), 3)}" if kind == "new_label" else ""
        named.append(f"{column!r}: {_MEANINGS[kind]}{labels}{share}")
    if len(flags) > _MOST_NAMED:
        named.append(f"{len(flags) - _MOST_NAMED:,} more in the column flags")
    if named or remarks:
        warnings.warn("; ".join(named + remarks), ForecastWarning, stacklevel=3)
