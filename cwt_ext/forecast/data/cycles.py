"""The calendar as model inputs, and the length of a season."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import pandas as pd

from cwt_ext.tables import Grid, local_time
from cwt_ext.tables.summary import find_cycle

_DAY = 86_400
_SECONDS = {"day": _DAY, "week": 7 * _DAY, "year": 365.2425 * _DAY}
_HARMONICS = {"day": 4, "week": 1, "year": 1}
_DAYS_APART = (0, 4, 5, 6)  # Monday, Friday, Saturday and Sunday differ from midweek
# With fewer repeats, a place in the cycle only names a stretch of the training rows.
_REPEATS_NEEDED = {"day": 5, "week": 4, "year": 1.9}
_CLEAR_F = 3.0
_SEASONS_READ = 4
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 160, 1_024
_LONGEST_SOUGHT = 1_000
_YEARS = ("1901", "2097")  # seven whole turns of the 28-year cycle of weekdays
_EASTER_DAYS = range(-4, 2)  # from the Wednesday before to the Monday after


def choose_cycles(grid: Grid, times: pd.Index) -> list[str]:
    """The cycles that the step resolves and that these training times go through often enough."""
    if grid.step_seconds is None:
        return []
    span = (times.max() - times.min()).total_seconds()
    return [
        name
        for name, seconds in _SECONDS.items()
        if 2 * grid.step_seconds <= seconds <= span / _REPEATS_NEEDED[name]
    ]


def shows_weekdays(values: pd.Series) -> bool:
    """Whether the change from one day's mean to the next depends on the weekday (an F test).

    Weather does not, and there the weekday would only help a network to memorise its rows.
    """
    local = cast(pd.DatetimeIndex, local_time(values.index))
    changes = values.set_axis(local).resample("D").mean().dropna().diff().dropna()
    by_weekday = changes.groupby(pd.DatetimeIndex(changes.index).day_of_week).transform("mean")
    groups = by_weekday.nunique()
    between = np.square(by_weekday - changes.mean()).sum() * (len(changes) - groups)
    within = np.square(changes - by_weekday).sum() * (groups - 1)
    return bool(between > _CLEAR_F * within)


def calendar_width(cycles: Sequence[str]) -> int:
    return sum(2 * _HARMONICS[name] for name in cycles) + len(_DAYS_APART) * ("week" in cycles)


def calendar_inputs(cycles: Sequence[str], times: pd.Index) -> Iterator[np.ndarray]:
    """One column at a time, by the clock on the wall."""
    local = local_time(times)
    if local is None:
        return
    seconds = local.to_numpy().astype("datetime64[s]").astype(np.int64)
    for name in cycles:
        angle = 2 * np.pi * (seconds / _SECONDS[name] % 1)
        for harmonic in range(1, _HARMONICS[name] + 1):
            yield np.sin(harmonic * angle)
            yield np.cos(harmonic * angle)
    if "week" in cycles:
        yield from (np.asarray(local.day_of_week == day) for day in _DAYS_APART)


@cache
def moving_days_autocorrelation() -> np.ndarray:
    """Of a month's working days and of its days of Easter, less the usual for it: (2, lags).

    Both move from year to year, so no season holds them. But they nearly repeat, and so a series'
    own past tells their effect, whatever its dates. The lags wrap around.
    """
    days = pd.date_range(*_YEARS, inclusive="left")
    easter = pd.date_range(*_YEARS, freq=pd.offsets.Easter())
    holidays = np.add.outer(easter.to_numpy(), np.array(_EASTER_DAYS, "timedelta64[D]")).ravel()
    # A week sums to nothing, so that February's length does not count.
    marks = {"working": np.where(days.day_of_week < 5, 2, -5), "easter": days.isin(holidays)}
    counts = pd.DataFrame(marks, days).resample("MS").sum().to_numpy().T.reshape(2, -1, 12)
    unusual = (counts - counts.mean(axis=1, keepdims=True)).reshape(2, -1)
    covariance = np.fft.irfft(np.abs(np.fft.rfft(unusual)) ** 2)
    return covariance / covariance[:, :1]


def choose_context(
    grid: Grid, season: int, cycles: Sequence[str], window: int | None
) -> tuple[list[int], int]:
    """The seasons of the structural forecast, and the most rows it reads: `window`, if given."""
    week = _SECONDS["week"] / grid.step_seconds if grid.step_seconds and "week" in cycles else 0
    lengths = {season, int(week)} if week % 1 == 0 else {season}
    longest = min(window or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    seasons = sorted(length for length in lengths if 1 < length < longest)
    wanted = window or max(_SHORTEST_CONTEXT, _SEASONS_READ * (max(seasons, default=0) + 1))
    return seasons, min(wanted, longest)


def choose_season(grid: Grid, values: np.ndarray) -> int:
    """Steps in a day, week or year, whichever suits the step; else the cycle that `values` show."""
    natural = {
        "second": _DAY / grid.count,
        "day": 7 if grid.count == 1 else round(364 / grid.count),
        "weekday": 5 / grid.count,
        "month": 12 / grid.count,
    }.get(grid.unit, 0)
    if natural % 1 == 0 and 2 <= natural <= len(values) / (5 if grid.unit == "second" else 2):
        return int(natural)
    return find_cycle(values, _LONGEST_SOUGHT) or 1
