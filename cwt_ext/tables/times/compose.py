"""The time of each row, from the columns and roles that the spec names."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Cells, Columns, as_text, distinct, mask
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MONTHS
from cwt_ext.tables.steps import DAY, microseconds
from cwt_ext.tables.times import dates, numbers
from cwt_ext.tables.times.dates import NOT_A_TIME, Stamps
from cwt_ext.tables.times.zones import zone_named
from cwt_ext.tables.values.numbers import numbers_in


def apply(draft: Draft, spec: Spec) -> None:
    """Take the columns of times out, and the rows that have no time."""
    names = list(spec.time_roles)
    if draft.times is None and names and all(name in draft.columns for name in names):
        times = _times(draft, spec)
        draft.times = times.rename(names[0] if len(names) == 1 and names != ["index"] else "time")
    if draft.times is not None and draft.times.hasnans:
        _leave_out_unread(draft, [name for name in names if name in draft.columns])
    for name in spec.clocks:
        if name in names or not isinstance(draft.columns.get(name), np.ndarray):
            draft.columns.pop(name, None)


def numbers_of(cells: Cells) -> np.ndarray:
    """NaN for what is no number, nor the name of a month."""
    if isinstance(cells, np.ndarray):
        values = cells.astype(float)
    elif np.isnan(values := numbers_in(cells := as_text(cells))).all():
        codes, words = distinct(cells)
        values = np.array([MONTHS.get(word.lower(), np.nan) for word in [*words, ""]])[codes]
    return np.where(np.abs(values) < 1e19, values, np.nan)


def stamps_of(columns: Columns, roles: Mapping[str, str], spec: Spec) -> tuple[Stamps, bool]:
    """Times on the wall clock, and whether days and months were swapped back."""
    cells: dict[str, Any] = {role: columns[name] for name, role in roles.items()}
    found = {r: numbers_of(c) for r, c in cells.items() if r not in ("date", "clock", "pattern")}
    clocks, (first, *_) = None, cells
    if "clock" in cells:
        clocks = dates.parse_clocks(as_text(cells["clock"]), np.inf if first == "clock" else 24)
    elif parts := [numbers.SECONDS[role](found[role]) for role in found if role in numbers.SECONDS]:
        clocks = numbers.since_midnight(np.sum(parts, axis=0))

    if first == "clock" and clocks:
        known = clocks[0] != NOT_A_TIME
        steps = np.diff(clocks[0][known], prepend=clocks[0][known][:1])
        backwards = (steps < 0).sum() > (steps > 0).sum()
        clocks[0][known] += DAY * np.cumsum(
            -1 * (steps > DAY / 2) if backwards else steps < -DAY / 2
        )
        return clocks, False
    if first == "date" and isinstance(cells[first], pd.DatetimeIndex):
        stamps = dates.plus(microseconds(cells[first]), None)
    elif first == "date":  # some logs write the date once a day
        text = as_text(cells[first])
        text = pc.fill_null_forward(text) if clocks or "period" in cells else text
        return dates.parse_dates(text, clocks, spec.date_order)
    elif first == "pattern":
        texts = [as_text(columns[name]) for name in roles if roles[name] == first]
        stamps = dates.in_format(pc.binary_join_element_wise(*texts, " "), str(spec.time_format))
    elif first == "digits":
        stamps = numbers.from_digits(found[first])
    elif first == "year":
        year = np.where(found[first] < 100, dates.full_year(found[first]), found[first])
        month = found["quarter"] * 3 - 2 if "quarter" in found else found.get("month", 1)
        days = numbers.compose(year, month, found.get("day", 1), found.get("day of year", 1))
        stamps = dates.plus(days, None)
    else:
        stamps = numbers.from_count(found[first], first)
    return stamps if clocks is None else dates.plus(stamps[0], clocks), False


def _times(draft: Draft, spec: Spec) -> pd.Index:
    cells = {role: draft.columns[name] for name, role in spec.time_roles.items()}
    if "elapsed" in cells:
        return pd.Index(numbers_of(cells["elapsed"]))
    if len(cells) == 1 and isinstance(cells.get("date"), pd.DatetimeIndex):
        return pd.DatetimeIndex(cells["date"])
    (wall, offsets), swapped = stamps_of(draft.columns, spec.time_roles, spec)
    if swapped:
        draft.note("Swapped back days and months that a spreadsheet had mixed up.")
    if (rows := dates.closing_midnights(wall)) is not None:
        draft.note("Each day ends with a row at 00:00, which is read as 24:00.")
        wall = wall.copy()
        wall[rows] += DAY
    wall = wall.view("datetime64[us]")
    if (far := (wall < np.datetime64("1000")) | (wall > np.datetime64("3000"))).any():
        raise InputError(f"The date {wall[far][0]!s:.10} is far off. Correct or remove it.")
    times, stated = pd.DatetimeIndex(wall), ~np.isnan(offsets)
    if "period" in cells:
        return _from_periods(times, numbers_of(cells["period"]), spec)
    if not stated.any():
        return times
    if (bare := ~stated & times.notna()).any():
        raise InputError(
            f"In {quoted(spec.time_roles)}, some times have an offset from UTC and others, such "
            f"as {times[bare][0]}, have none. Give every time an offset, or none."
        )
    draft.offsets = np.nan_to_num(offsets).astype(np.int64)
    return (times - draft.offsets.astype("timedelta64[s]")).tz_localize("UTC")


def _from_periods(days: pd.DatetimeIndex, period: np.ndarray, spec: Spec) -> pd.DatetimeIndex:
    """Periods count elapsed time from local midnight, so a day of a clock change has 46 or 50."""
    count, period = spec.periods or 1, period - spec.first_period
    starts = pd.to_timedelta(np.where(np.abs(period) < 1e3, period, np.nan) * 86400 / count, "s")
    zone = zone_named(spec.timezone) if spec.timezone else None
    summer = np.ones(len(days), bool)
    times = days.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward") + starts
    odd = days[times.notna() & (times.tz_localize(None).normalize() != days)]
    if zone is None:
        last = pd.Series(period).groupby(days).max().iloc[1:-1]
        odd = odd.append(last.index[(last == count * 23 // 24 - 1) & (last.index.dayofweek == 6)])
    if len(odd):
        raise InputError(
            f"The periods of {odd[0]:%Y-%m-%d} do not fill that day. If the clocks changed, name "
            "the `timezone` in which they did, such as Europe/London."
        )
    return times.as_unit("us")


def _leave_out_unread(draft: Draft, names: list[str]) -> None:
    """A few rows without a time are left out; more than that means it is being misread."""
    unread = draft.times.isna()
    filled = np.zeros(len(unread), bool)
    for cells in draft.columns.values():
        filled |= mask(cells.is_valid()) if isinstance(cells, pa.ChunkedArray) else pd.notna(cells)
    if empty := np.count_nonzero(unread & ~filled):
        draft.note(f"Skipped {counted(empty, 'empty row')}.")
    if len(rows := np.flatnonzero(unread & filled)):
        texts = [
            as_text(draft.columns[name]).take(rows).fill_null("").to_pylist() for name in names
        ]
        spelled = [" ".join(row).strip() for row in zip(*texts, strict=True)]
        garbled = [text for text in spelled if re.search(r"\d", text)]
        if len(garbled) > max(2, len(unread) / 100) or len(rows) > filled.sum() / 2:
            raise InputError(
                f"Cannot read the time of {counted(len(rows), 'row')} in {quoted(names)}, such as "
                f"{quoted((garbled or spelled)[:2])}. Mend them, or see `time` and `time_format`."
            )
        examples = quoted(list(dict.fromkeys(garbled + spelled))[:3])
        draft.note(f"Left out {counted(len(rows), 'row')} with no readable time: {examples}.")
    draft.keep_rows(~unread)
