"""Readings that may be in another unit: drift and growth leave a range by degrees, and these leap.

A forecast can allow for both a real step and a fault, but what is learnt cannot. A step counts as
real once it has lasted and the readings move as they did: a unit changes their size as well.
"""

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.check import FAR, HOPELESS, OUTSIDE
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.profile import GLITCH, Profile
from cwt_ext.forecast.data.schema import Column

_SMOOTHED = 5  # readings, so that a spike neither starts a stretch nor ends one
_UNMEASURED = (-4.0, 4.0)  # in standard deviations, for a soft sensor saved without a profile
_LASTING = 2  # windows
_ALIKE = 1.4  # the most that moves may grow or shrink by; from °C to °F it is 1.8
_KELVIN = 273.15  # the one usual change of unit that leaves their size alone


def leapt_rows(
    data: Dataset,
    column: Column,
    readings: np.ndarray,
    remedy: str,
    learnt: np.ndarray | None = None,
) -> np.ndarray:
    """The stretches that leap far out of the column's range, and come back.

    It is an error if one does not come back, or if the rows already `learnt` are out of range.
    Only with `learnt`, which shows that these are the model's own rows, can a step be real.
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
        first = np.flatnonzero(np.append(True, ~odd))[-1]  # of the stretch that has not come back
        if learnt is not None and column.profile:
            lasts = len(rows) - first >= _LASTING * data.schema.window
            if lasts and _is_real_step(rows[first:], values[first:], column.profile, scale):
                odd[first:] = False
            if learnt[rows].sum() >= data.schema.window:
                outside = _excess(values[learnt[rows]], low, high) > OUTSIDE
                # The range may be that of the latest rows alone, so those must be outside too.
                if min(outside.mean(), outside[-len(outside) // 4 :].mean()) > 0.5:
                    odd[:], first = True, 0
        if odd[-1]:
            since = rows[first:]
            where = "" if series is None else f" of series {series!r}"
            raise InputError(
                f"{column.name!r}{where} reads about {np.median(readings[since]):.4g} since "
                f"{data.times[since[0]]}, but the model learnt from {centre + scale * low:.4g} to "
                f"{centre + scale * high:.4g}; is it in another unit? {remedy}"
            )
        leapt[rows] = odd
    return leapt


def _is_real_step(rows: np.ndarray, values: np.ndarray, profile: Profile, scale: float) -> bool:
    """Beyond `GLITCH` nothing is learnt, so such a step needs a new fit with new scales."""
    level, settled = np.median(values), len(rows) // 4
    moves = np.sqrt(np.square(np.diff(values[settled:])).sum() / (rows[-1] - rows[settled]))
    kelvin = level + np.array([-_KELVIN, _KELVIN]) / scale
    is_alike = 1 / _ALIKE < moves / max(profile.spreads[0], 1e-12) < _ALIKE
    return bool(is_alike and abs(level) < GLITCH and profile.excess(kelvin).min() > OUTSIDE)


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
