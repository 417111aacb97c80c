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
_LULL = 3  # times as long as a stretch has been out of range
_ALIKE = 1.4  # the most that moves may grow or shrink by; from °C to °F it is 1.8
_KELVIN = 273.15  # the one usual change of unit that leaves their size alone


def leapt_rows(
    data: Dataset,
    column: Column,
    readings: np.ndarray,
    remedy: str,
    learnt: np.ndarray | None = None,
    sudden: int = 1,
) -> np.ndarray:
    """The stretches that leap far out of the column's range, and come back.

    A leap may take `sudden` readings, since a unit that changes near 0 shows only as they rise.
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
        odd = _stretches(values, low, high, far, sudden)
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
            excess = _excess(values[first:], low, high)
            since = rows[first:][excess >= min(OUTSIDE, excess.max())]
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


def _stretches(values: np.ndarray, low: float, high: float, far: float, sudden: int) -> np.ndarray:
    level = pd.Series(values).rolling(_SMOOTHED, min_periods=1, center=True).median().to_numpy()
    marked, start = np.zeros(len(level), bool), 0
    while len(rest := level[start:]):
        before = np.append(np.full(sudden, low), rest)[: len(rest)]
        lows = np.minimum.accumulate(np.minimum(low, before))  # as far as it has drifted
        highs = np.maximum.accumulate(np.maximum(high, before))
        if not len(leaps := np.flatnonzero(_excess(rest, lows, highs) > far)):
            break
        leap = leaps[0]
        low, high = lows[leap], highs[leap]
        away = _excess(rest, low, high) > OUTSIDE
        first = np.flatnonzero(np.append(True, ~away[:leap]))[-1]
        end = first + _length(away[first:], sudden)
        marked[start + first : start + end] = True
        start += end
    return marked


def _length(away: np.ndarray, longest_lull: int) -> int:
    """Of the stretch that starts here. In any unit, a calm or a night reads near 0 and in range."""
    rows = np.flatnonzero(away)
    lulls = np.diff(rows, append=len(away)) - 1
    ends = lulls >= np.minimum(longest_lull, _LULL * np.arange(1, len(rows) + 1))
    if ends.any():
        return rows[ends.argmax()] + 1
    return len(away) if lulls[-1] <= lulls[:-1].max(initial=0) else rows[-1] + 1


def _excess(values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.maximum(low - values, values - high) / np.maximum(high - low, 1.0)
