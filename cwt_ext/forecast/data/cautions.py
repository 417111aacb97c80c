"""Warnings about a forecast that can be made, but on poorer ground than the back-test's."""

import warnings

import numpy as np
import pandas as pd

from cwt_ext.errors import ForecastWarning
from cwt_ext.forecast.data.dataset import Dataset


def caution(text: str) -> None:
    """Warn at the line that called `predict`, from two levels inside it."""
    warnings.warn(text, ForecastWarning, stacklevel=5)


def check_windows(data: Dataset, origins: np.ndarray) -> None:
    """Only the last origin of each series, which is the one that a user acts on."""
    origins = origins[np.diff(data.series[origins], append=-1) != 0]
    rows = origins[:, None] - np.arange(data.schema.window)
    _check_ages(data, origins, rows)
    _check_sizes(data, rows)


def _check_ages(data: Dataset, origins: np.ndarray, rows: np.ndarray) -> None:
    if len(stale := origins[data.stale[origins]]):
        caution(
            f"the forecast from {data.times[stale[0]]} rests on an old reading: the target has "
            f"had none for more than {data.schema.max_gap} rows"
        )
    for column in data.schema.past:
        absent = pd.isna(data.table.columns[column.name])
        if not column.is_sparse and len(silent := origins[absent[rows].all(axis=1)]):
            caution(
                f"the forecast from {data.times[silent[0]]} rests on an old reading: "
                f"{column.name!r} has had none for {data.schema.window} rows or more"
            )


def _check_sizes(data: Dataset, rows: np.ndarray) -> None:
    if len(wild := rows[data.wild[rows]]):
        caution(
            f"a reading at {data.times[wild[0]]} is far outside those that the model learnt "
            "from; if it is a fault, see --na and --valid"
        )
