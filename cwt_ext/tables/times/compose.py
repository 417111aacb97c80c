"""The time of each row, from the columns and roles that the spec names."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Cells, Columns, as_text, count_filled, distinct
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MONTHS
from cwt_ext.tables.steps import DAY, SECOND, localized
from cwt_ext.tables.times import dates
from cwt_ext.tables.times.dates import Stamps, calendar, duration
from cwt_ext.tables.times.zones import zone_named
from cwt_ext.tables.values.numbers import numbers_in

UNIX = {"Unix seconds": SECOND, "Unix ms": 1000, "Unix µs": 1, "Unix ns": 0.001}
# The seconds since midnight that a column of each role stands for.
_SECONDS: dict[str, Any] = {
    "hour": lambda n: n * 3600,
    "minute": lambda n: n * 60,
    "second": lambda n: n,
    "part of a day": lambda n: (n * 86400).round(),
    "hhmm": lambda n: n // 100 * 3600 + n % 100 * 60,
    "hhmmss": lambda n: n // 1e4 * 3600 + n // 100 % 100 * 60 + n % 100,
}


def apply(draft: Draft, spec: Spec) -> None:
    """Take the columns of times out, and the rows that have no time."""
    names = [name for name in spec.time_roles if name in draft.columns]
    if draft.times is None and names and len(names) == len(spec.time_roles):
        name = names[0] if len(names) == 1 and names != ["index"] else "time"
        draft.times = _times(draft, spec).rename(name)
    if draft.times is not None and draft.times.hasnans:
        _leave_out_unread(draft, names)
    draft.columns = {n: cells for n, cells in draft.columns.items() if n not in spec.clocks}


def numbers_of(cells: Cells) -> np.ndarray:
    """NaN for what is no number, nor the name of a month."""
    if np.isnan(values := numbers_in(cells)).all():
        codes, words = distinct(as_text(cells))
        values = np.array([MONTHS.get(word.lower(), np.nan) for word in [*words, ""]])[codes]
    return np.where(np.abs(values) < 1e19, values, np.nan)


def clocks_of(cells: dict[str, Any]) -> Stamps | None:
    """The time of day, from the cells of each role."""
    if "clock" in cells:
        return dates.parse_clocks(as_text(cells["clock"]), 24 if len(cells) > 1 else np.inf)
    parts = [_SECONDS[role](numbers_of(cells[role])) for role in cells if role in _SECONDS]
    return (_within_a_day(sum(parts)), np.nan) if parts else None


def _within_a_day(seconds: Any) -> np.ndarray:
    return duration(np.where((seconds >= 0) & (seconds < 25 * 3600), seconds * SECOND, np.nan))


def stamps_of(columns: Columns, spec: Spec, note: Any = id) -> Stamps:
    """The first role says how to read the date, and the others add to it."""
    cells: dict[str, Any] = {role: columns[name] for name, role in spec.time_roles.items()}
    (role, first), clocks, offsets = next(iter(cells.items())), clocks_of(cells), np.nan
    if role == "date" and not isinstance(first, pd.DatetimeIndex):
        text = pc.fill_null_forward(as_text(first)) if len(cells) > 1 else as_text(first)
        return dates.parse_dates(text, clocks, spec.date_order, note)  # it may stand once a day
    if role == "date":
        wall = first.tz_localize(None).to_numpy("M8[us]")
    elif role == "clock" and clocks:  # a day passes when the clock comes round
        steps = pd.Series(clocks[0] / duration(DAY)).ffill().diff().to_numpy()
        turns = -1 * (steps > 0.5) if (steps < 0).sum() > (steps > 0).sum() else steps < -0.5
        wall = np.datetime64("1970") + duration(DAY * np.cumsum(turns))
    elif role == "pattern":
        texts = [as_text(columns[name]) for name, each in spec.time_roles.items() if each == role]
        joined = pc.binary_join_element_wise(*texts, " ")
        wall, offsets = dates.in_format(joined, str(spec.time_format))
    else:
        wall = _from_numbers(role, {role: numbers_of(each) for role, each in cells.items()})
    return (wall + clocks[0], clocks[1]) if clocks else (wall, 0 if role in UNIX else offsets)


def _from_numbers(role: str, numbers: dict[str, Any]) -> np.ndarray:
    first = numbers[role]
    if role == "year":
        month = numbers["quarter"] * 3 - 2 if "quarter" in numbers else numbers.get("month", 1)
        later = np.round((numbers.get("day of year", 1) - 1) * 86400) * SECOND
        return calendar(first, month, numbers.get("day", 1)) + duration(later)
    if role == "digits":  # 200907, 20090701, 2009070100 and so on
        digits = len(str(int(np.nanmedian(first))))
        full = first * 10.0 ** (14 - digits) + (1e6 if digits == 6 else 0)
        days = calendar(full // 1e10, full // 1e8 % 100, full // 1e6 % 100)
        return days + _within_a_day(_SECONDS["hhmmss"](full % 1e6))
    if role in UNIX:
        return np.datetime64("1970") + duration(first * UNIX[role])
    steps = np.diff(np.unique(first[np.isfinite(first)]))
    resolution = SECOND if not len(steps) or np.median(steps) * 86400 > 0.99 else 1000
    return np.datetime64("1899-12-30") + duration((first * (DAY / resolution)).round() * resolution)


def _times(draft: Draft, spec: Spec) -> pd.Index:
    cells: dict[str, Any] = {role: draft.columns[name] for name, role in spec.time_roles.items()}
    if "elapsed" in cells:
        return pd.Index(numbers_of(cells["elapsed"]))
    if len(cells) == 1 and isinstance(cells.get("date"), pd.DatetimeIndex):
        return pd.DatetimeIndex(cells["date"])
    wall, offsets = stamps_of(draft.columns, spec, draft.note)
    if _ends_days(ticks := wall.view(np.int64), midnights := ticks % DAY == 0):
        draft.note("Each day ends with a row at 00:00, which is read as 24:00.")
        wall = wall + duration(DAY * midnights)
    if (far := (wall < np.datetime64("1000")) | (wall > np.datetime64("3000"))).any():
        raise InputError(f"The date {wall[far][0]!s:.10} is far off. Correct or remove it.")
    times, offsets = pd.DatetimeIndex(wall), np.broadcast_to(offsets, len(wall))
    if "period" in cells:
        return _from_periods(times, numbers_of(cells["period"]) - spec.first_period, spec)
    if np.isnan(offsets).all():
        return times
    if len(bare := times[np.isnan(offsets)].dropna()):
        raise InputError(f"Some times have an offset from UTC but {bare[0]} has none. Add it.")
    draft.offsets = np.nan_to_num(offsets).astype(np.int64)
    return (times - draft.offsets.astype("m8[s]")).tz_localize("UTC")


def _ends_days(wall: np.ndarray, midnights: np.ndarray) -> bool:
    """Whether each row at midnight follows the evening of its own date, and so means 24:00."""
    if not len(rows := np.flatnonzero(midnights)) or rows[0] < 2:
        return False
    late, later = wall[rows - 2], wall[rows - 1]
    on_step = (late < later) & (later + (later - late) == wall[rows] + DAY)
    return bool((later // DAY * DAY == wall[rows]).all() and on_step.mean() > 0.5)


def _from_periods(days: Any, period: np.ndarray, spec: Spec) -> pd.DatetimeIndex:
    """Periods count elapsed time from local midnight, so a day of a clock change has 46 or 50."""
    count, zone = spec.periods or 1, zone_named(spec.timezone)
    times = localized(days, zone) + duration(period.clip(-1, 999) * DAY / count)
    odd = days[times.notna() & (times.tz_localize(None).normalize() != days)]
    if zone is None:
        last: Any = pd.Series(period).groupby(days).max().iloc[1:-1]
        odd = odd.append(last.index[(last == count * 23 // 24 - 1) & (last.index.day_of_week == 6)])
    if len(odd):
        cause = "If the clocks changed then, name their `timezone`, such as Europe/London."
        raise InputError(f"The periods of {odd[0]:%Y-%m-%d} do not match that day. {cause}")
    return times


def _leave_out_unread(draft: Draft, names: list[str]) -> None:
    """A few rows without a time are left out; more than that means it is being misread."""
    unread, filled = draft.times.isna(), count_filled(draft.columns) > 0
    if empty := np.count_nonzero(unread & ~filled):
        draft.note(f"Skipped {counted(empty, 'empty row')}.")
    if len(rows := np.flatnonzero(unread & filled)):
        texts = (as_text(draft.columns[name]).take(rows).to_pylist() for name in names)
        spelled = [" ".join(filter(None, row)) for row in zip(*texts, strict=True)]
        garbled = [text for text in spelled if re.search(r"\d", text)]
        examples = quoted([*dict.fromkeys(garbled + spelled)][:3])
        which = f"{counted(len(rows), 'row')} with no readable time in {quoted(names)}: {examples}"
        if len(garbled) > max(2, len(unread) / 100) or len(rows) > filled.sum() / 2:
            raise InputError(f"There are {which}. Correct them, or see `time` and `time_format`.")
        draft.note(f"Left out {which}.")
    draft.keep_rows(~unread)
