"""Readings that may be in another unit: drift and growth leave a range by degrees, and these leap.

A forecast can allow for both a real step and a fault. What is learnt cannot, so it takes neither.
"""

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.check import FAR, HOPELESS, OUTSIDE
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.schema import Column

_SMOOTHED = 5  # readings, so that a spike neither starts a stretch nor ends one
_UNMEASURED = (-4.0, 4.0)  # in standard deviations, for a soft sensor saved without a profile


def leapt_rows(
    data: Dataset,
    column: Column,
    readings: np.ndarray,
    remedy: str,
    learnt: np.ndarray | None = None,
) -> np.ndarray:
    """The stretches that leap far out of the column's range, and come back.

    It is an error if one does not come back, or if the rows already `learnt` are out of range.
    """
    low, high = (column.profile.low, column.profile.high) if column.profile else _UNMEASURED
    far = FAR if column in data.schema.targets else HOPELESS
    leapt = np.zeros(len(readings), bool)
    for number, series in enumerate(data.schema.series):  # a new one has no range of its own
        span = data.table.spans.get(series, slice(0, 0))
        if not len(rows := span.start + np.flatnonzero(~np.isnan(readings[span]))):
            continue
        centre, scale = column.centre[number], column.scale[number]
        values = (readings[rows] - centre) / scale
        if _excess(values, low, high).max() <= OUTSIDE:
            continue
        odd = _stretches(values, low, high, far)
        if learnt is not None and column.profile and learnt[rows].sum() >= data.schema.window:
            outside = _excess(values[learnt[rows]], low, high) > OUTSIDE
            # The range may be that of the latest rows alone, so those must be outside too.
            odd |= min(outside.mean(), outside[-len(outside) // 4 :].mean()) > 0.5
        if odd[-1]:
            since = rows[np.flatnonzero(np.append(True, ~odd))[-1] :]
            where = "" if series is None else f" of series {series!r}"
            raise InputError(
                f"{column.name!r}{where} reads about {np.median(readings[since]):.4g} since "
                f"{data.times[since[0]]}, but the model learnt from {centre + scale * low:.4g} to "
                f"{centre + scale * high:.4g}; is it in another unit? {remedy}"
            )
        leapt[rows] = odd
    return leapt


def _stretches(values: np.ndarray, low: float, high: float, far: float) -> np.ndarray:
    level = pd.Series(values).rolling(_SMOOTHED, min_periods=1, center=True).median().to_numpy()
    before = np.append(low, level[:-1])
    lows, highs = np.minimum(low, before), np.maximum(high, before)  # as far as it has drifted
    marked = np.zeros(len(level), bool)
    for leap in np.flatnonzero(_excess(level, lows, highs) > far):
        if not marked[leap]:
            away = _excess(level[leap:], lows[leap], highs[leap]) > OUTSIDE
            marked[leap:] = np.logical_and.accumulate(away)
    return marked


def _excess(values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.maximum(low - values, values - high) / np.maximum(high - low, 1.0)
