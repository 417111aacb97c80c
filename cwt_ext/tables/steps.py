"""A regular sequence of times: how to find it, and how it goes on."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted

SECOND = 1_000_000  # times are whole microseconds
DAY = 86_400 * SECOND
MONTH_END = 31

Unit = Literal["row", "second", "day", "weekday", "month"]
_SECONDS = {"second": 1.0, "day": 86400.0, "weekday": 86400.0, "month": 2629746.0}
_NAMES = {86400: "day", 3600: "hour", 60: "minute", 1: "second"}
_ROUND_STEPS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_ROUND_STEPS += [n * size * SECOND for size in (1, 60) for n in (1, 2, 3, 5, 10, 15, 20, 30)]
_ROUND_STEPS += [n * 3600 * SECOND for n in (1, 2, 3, 4, 6, 8, 12)]
_ROUND_STEPS += [n * DAY for n in (1, 2, 3, 5, 7, 10, 14, 30, 60, 90, 180, 365)]
_STEP_UNITS: dict[str, tuple[Unit, float]] = {
    "ms": ("second", 0.001),
    "s|S|secs?|seconds?": ("second", 1),
    "m|T|mins?|minutes?": ("second", 60),
    "h|H|hours?|hourly": ("second", 3600),
    "d|D|days?|daily": ("day", 1),
    "w|W|weeks?|weekly": ("day", 7),
    "M[SE]?|mo|months?|monthly": ("month", 1),
    "Q[SE]?|quarters?": ("month", 3),
    "Y[SE]?|y|years?": ("month", 12),
}


@dataclass(frozen=True)
class Grid:
    """One step is `count` units.

    Seconds are elapsed time. Days follow the local clock through daylight saving. Weekdays are
    the days of `weekmask`, which starts on Monday. Months fall on `days`, or on the last day of a
    shorter month; with two of them, `count` is a half. Rows are plain numbers.
    """

    unit: Unit = "row"
    count: float = 1
    days: tuple[int, ...] = (1,)
    weekmask: str = "1111100"

    def __post_init__(self) -> None:
        days = 0 < min(self.days) <= max(self.days) <= MONTH_END and "1" in self.weekmask
        if not (days and 0 < self.stride < 2**62 and re.fullmatch("[01]{7}", self.weekmask)):
            raise InputError(f"Times cannot follow {self!r}.")

    @classmethod
    def parse(cls, step: str) -> "Grid":
        """From a step such as 15min, 1h, 1D or 1MS."""
        for pattern, (unit, size) in _STEP_UNITS.items():
            if match := re.fullmatch(rf"(\d{{1,5}}(?:\.\d+)?)? ?(?:{pattern})", step):
                count = float(match[1] or 1) * size
                if unit == "second" and count > 3600 and 86400 % count * (count % 86400) == 0:
                    unit, count = "day", count / 86400
                if count >= 0.001 and (unit != "month" or count.is_integer()):
                    return cls(unit, count, (MONTH_END if step.endswith("E") else 1,))
        raise InputError(f"`resample` is a step like 15min, 1h, 1D, 1W or 1MS, not {step!r}.")

    @property
    def step_seconds(self) -> float | None:
        """The usual step; for months, the mean one. None without times."""
        return None if self.unit == "row" else round(self.count * _SECONDS[self.unit], 6)

    @property
    def stride(self) -> float:
        """One step, on the scale of `ticks`."""
        if self.unit in ("second", "day"):
            return round(self.count * _SECONDS[self.unit] * SECOND)
        return self.count if self.unit == "row" and self.count % 1 else max(int(self.count), 1)

    def __str__(self) -> str:
        if len(self.days) > 1:
            return f"{len(self.days)} times a month"
        if self.unit == "month":
            return counted(self.count, "month") + ", at its end" * (MONTH_END in self.days)
        if self.unit == "weekday":
            return "1 working day"
        if self.step_seconds is None:
            return "1 row" if self.count == 1 else f"{self.count:.10g}"
        size = next((size for size in _NAMES if self.step_seconds % size == 0), 1)
        return counted(self.step_seconds / size, _NAMES[size])

    def ticks(self, times: pd.Index) -> np.ndarray:
        """The times on a scale along which the grid is even."""
        if self.unit == "second" or not isinstance(times, pd.DatetimeIndex):
            return ticks_of(times)
        wall = ticks_of(times.tz_localize(None) if times.tz else times)
        if self.unit == "day":
            return wall
        days = (wall // DAY).view("datetime64[D]")
        if self.unit == "weekday":
            return np.busday_count(self._days(np.array(0)), days, self.weekmask)
        within = np.searchsorted(self.days[1:], _days_of_month(times), "right")
        return days.astype("datetime64[M]").view(np.int64) * len(self.days) + within

    def times(self, ticks: np.ndarray, example: Any) -> pd.Index:
        """The inverse of `ticks`, with the zone and the time of day of `example`."""
        if self.unit == "row":
            return pd.Index(ticks if ticks.dtype.kind == "i" else ticks.round(9))
        if self.unit == "second":
            utc = pd.DatetimeIndex(ticks.view("datetime64[us]"))
            return utc if example.tz is None else utc.tz_localize("UTC").tz_convert(example.tz)
        if self.unit != "day":
            wall = example.tz_localize(None)
            ticks = self._days(ticks).view(np.int64) * DAY
            ticks += (wall - wall.normalize()) // pd.Timedelta(microseconds=1)
        return localized(pd.DatetimeIndex(ticks.view("datetime64[us]")), example.tz)

    def after(self, last: Any, steps: int) -> pd.Index:
        """The `steps` times that follow `last`. Future holidays are not known."""
        start = self.ticks(pd.Index([last]))[0]
        return self.times(start + self.stride * np.arange(1, steps + 1), last)

    def _days(self, ticks: np.ndarray) -> np.ndarray:
        if self.unit == "weekday":
            return np.busday_offset("1970-01-01", ticks, "forward", self.weekmask)
        months, within = np.divmod(ticks, len(self.days))
        first, following = ((months + n).astype("datetime64[M]").astype("M8[D]") for n in (0, 1))
        return np.minimum(first + np.array(self.days)[within] - 1, following - 1)


def _days_of_month(times: pd.DatetimeIndex) -> np.ndarray:
    return np.where(times.day == times.days_in_month, MONTH_END, times.day)


def ticks_of(times: pd.Index) -> np.ndarray:
    """Microseconds, or the plain numbers."""
    is_dated = isinstance(times, pd.DatetimeIndex)
    return np.asarray(times.array, "M8[us]").view(np.int64) if is_dated else times.to_numpy()


def local_time(times: pd.Index) -> pd.DatetimeIndex | None:
    """The times as a clock on the wall showed them, or None for plain row numbers."""
    return times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else None


def localized(wall: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    return wall.tz_localize(zone, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward")


def commonest(values: np.ndarray) -> tuple[Any, float]:
    """The most frequent value (the least, in a tie) and its share."""
    if (values == values[0]).all():
        return values[0].item(), 1.0
    levels, counts = np.unique(values, return_counts=True)
    return levels[counts.argmax()].item(), counts.max() / len(values)


def steps_between(ticks: np.ndarray, series: np.ndarray | None) -> np.ndarray:
    """The distances between sorted times, leaving out repeats and the joins between series."""
    steps = np.diff(ticks)
    return steps[(steps > 0) if series is None else (steps > 0) & (series[1:] == series[:-1])]


def infer_grid(times: pd.Index, series: np.ndarray | None, sparse: bool = False) -> Grid | None:
    """The grid that sorted times follow, or None if no series has two of them.

    If they are `sparse`, its step is the longest that all lie on, however rare it is.
    """
    steps = steps_between(ticks_of(times), series)
    if not len(steps):
        return None
    if not isinstance(times, pd.DatetimeIndex):
        step, share = (steps.min().item(), 1) if sparse else commonest(steps.round(9))
        return Grid("row", (step if share >= 0.2 else float(f"{np.median(steps):.2g}")) or 1e-9)
    usual = (lambda steps: int(np.gcd.reduce(steps))) if sparse else _usual_step
    step = usual(steps)
    shortest = steps.min() if sparse else step
    if shortest >= 7 * DAY and (monthly := _monthly(times, series, shortest, sparse)):
        return monthly
    if shortest < 2 * 3600 * SECOND:
        return Grid("second", step / SECOND)
    wall_steps = steps_between(Grid("day").ticks(times), series)
    wall_step = usual(wall_steps) if len(wall_steps) else step
    advantage = (wall_steps % wall_step == 0).sum() - (steps % step == 0).sum()
    if advantage < 0 or (advantage == 0 and step % DAY and wall_step <= step):
        return Grid("second", step / SECOND)
    working_days = wall_step % DAY == 0 and wall_step <= 3 * DAY and _working_days(times)
    return working_days or Grid("day", wall_step / DAY)


def _usual_step(steps: np.ndarray) -> int:
    step, share = commonest(steps)
    exact = share == 1 or (share >= 0.2 and (steps % step == 0).mean() >= 0.9)
    typical = step if exact or share >= 0.5 else np.median(steps)
    nearest = _ROUND_STEPS[np.abs(np.log(np.divide(_ROUND_STEPS, typical))).argmin()]
    if exact or share >= 0.5:  # even exact times drift, if a spreadsheet filled them down
        return nearest if abs(nearest / step - 1) < (1e-4 if exact else 0.02) else step
    # A steady logger at an odd step keeps it; scattered times get a round one.
    steady = steps[np.abs(steps / typical - 1) < 0.1]
    if len(steady) > 0.8 * len(steps) and abs(nearest / steady.mean() - 1) > 0.02:
        resolution = SECOND if typical > 10 * SECOND else max(nearest // 100, 1)
        return round(steady.mean() / resolution) * resolution
    return nearest


def _monthly(times: pd.DatetimeIndex, series: Any, step: int, sparse: bool) -> Grid | None:
    steps, months = (steps_between(Grid(unit).ticks(times), series) for unit in ("day", "month"))
    if step < 27 * DAY or len(months) < 0.95 * len(steps):
        each = np.unique(_days_of_month(times)).tolist()
        regular = 1 < len(each) <= len(steps) / 3 and min(np.diff(each)) > 7
        return Grid("month", 1 / len(each), tuple(each)) if regular else None
    days = times.day.to_numpy()
    left = times.days_in_month.to_numpy() - days
    day, share = commonest(days)
    if (left == 0).mean() >= max(share, 0.9):
        day = MONTH_END
    elif share < 0.9:
        if commonest(steps)[1] > 0.9 or np.ptp(days) > 6:
            return None  # every four weeks, say
        day = MONTH_END if left.max() <= 4 else day  # the last or first working day
    return Grid("month", int(np.gcd.reduce(months)) if sparse else commonest(months)[0], (day,))


def _working_days(times: pd.DatetimeIndex) -> Grid | None:
    present = np.bincount(times.day_of_week, minlength=7)
    weekmask = "".join("1" if count else "0" for count in present)
    rest_days_seen = (times.max() - times.min()).days >= (11 if weekmask == "1111100" else 27)
    regular = present[present > 0].min() >= present.max() / 2
    fits = rest_days_seen and regular and 1 < weekmask.count("1") < 7
    return Grid("weekday", weekmask=weekmask) if fits else None
