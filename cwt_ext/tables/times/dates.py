"""One column of dates or clock times, however it is spelled, to times."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError
from cwt_ext.tables.cells import Text, distinct, mask, sample
from cwt_ext.tables.spelling import CLOCK, DATE_AND_CLOCK, DATE_LAST, MONTHS
from cwt_ext.tables.steps import DAY, SECOND, infer_grid

FIRST = {"dmy": "day", "mdy": "month", "ymd": "year"}
_INTERVAL = re.compile(r"(\d\d?:\d\d)-(\d\d?:\d\d)")
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2},
    **{"MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}

# Times on the wall clock (NaT if unreadable), and seconds ahead of UTC (NaN if not stated).
Stamps = tuple[np.ndarray, Any]


def duration(micros: Any) -> np.ndarray:
    return np.where(np.abs(micros) < 5e16, np.round(micros), np.nan).astype("m8[us]")


def calendar(year: np.ndarray, month: Any, day: Any) -> np.ndarray:
    """Midnight of each date. Two digits are the latest such year that is at most ten years off."""
    latest = dt.date.today().year + 10
    year = np.where(year < 100, latest - (latest - year) % 100, year)
    valid = (year < 1e4) & (year == year.round()) & (month >= 1) & (month <= 12)
    months = np.where(valid, (year - 1970) * 12 + month - 1, np.nan).astype("M8[M]")
    days = months + duration((np.floor(day) - 1) * DAY)
    return np.where(days.astype("M8[M]") == months, days, np.datetime64("NaT", "us"))


def parse_dates(text: Text, clocks: Stamps | None, order: str | None, note: Any) -> Stamps:
    """Dates with their own times of day, or with `clocks` from other columns."""
    try:
        text[:100].cast(pa.timestamp("us"))  # a cast that fails on many cells is slow to say so
        iso = text.cast(pa.timestamp("us")).to_numpy()
        return (iso + clocks[0], clocks[1]) if clocks else (iso, np.nan)
    except pa.ArrowInvalid:
        codes, fields, own = _split(text)
    since_midnight, offsets = clocks or parse_clocks(own)
    days = _midnights(fields, order)
    # A spreadsheet of another locale swaps day and month where it can, and leaves the rest text.
    converted = [len(date) == 3 and len(date[0]) == 4 for date in fields]
    if len({*converted}) > 1 and converted == (pd.DatetimeIndex(days[:-1]).day <= 12).tolist():
        back = _midnights([[f[0], *f[:0:-1]] if len(f[0]) == 4 else f for f in fields], order)
        if _evenness(back[codes] + since_midnight) > _evenness(days[codes] + since_midnight):
            note("Swapped back days and months that a spreadsheet had mixed up.")
            days = back
    return days[codes] + since_midnight, offsets


def infer_order(text: Text, clocks: Stamps | None, earlier: str | None) -> Any:
    """The order in which all dates exist; failing that, the only one that gives an even step."""
    example = next((cell for cell in text.drop_null().to_pylist() if not cell[:4].isdigit()), "")
    codes, fields, own = _split(text) if example else (0, [], None)
    days = {order: _midnights(fields, order) for order in (*FIRST, None)}
    valid = {order: days[order][~np.isnat(days[order])].view(np.int64) for order in FIRST}
    most = max(map(len, valid.values()))
    spans = {order: np.ptp(each) for order, each in valid.items() if len(each) == most > 0}
    if all(np.array_equal(days[order], days[None], equal_nan=True) for order in spans):
        return earlier
    # A two-digit year is the field that stays put, and it never comes first before a point.
    if len(spans) > 1 and "ymd" in spans:
        first, last = spans["ymd"], min(spans[order] for order in spans if order != "ymd")
        if first * 10 < last:
            return "ymd"
        if last or first or "." in example[:3]:
            del spans["ymd"]
    if len(spans) == 1 or earlier in spans:
        return earlier if earlier in spans else next(iter(spans))
    times = {order: days[order][codes] + (clocks or parse_clocks(own))[0] for order in spans}
    (low, _), (high, best) = sorted((_evenness(times[order]), order) for order in spans)[-2:]
    if high < 1.5 * low or high < 0.3:
        raise InputError(
            f"{example!r} could have the {' or the '.join(map(FIRST.__getitem__, spans))} first. "
            "Pass `dayfirst=True` or `dayfirst=False`, or give the `time_format`."
        )
    return best


def _evenness(wall: np.ndarray) -> float:
    """The share of their grid that the times fill."""
    grid = infer_grid(times := pd.DatetimeIndex(np.unique(wall)).dropna(), None)
    return 1 if grid is None else len(times) / (np.ptp(grid.ticks(times)) / grid.stride + 1)


def _split(text: Text) -> tuple[np.ndarray, list[list[str]], Text]:
    """Each cell's position among the distinct dates, their fields, and each cell's time of day."""
    some = sample(text, 5)
    for pattern, replacement in DATE_LAST:
        if any(re.match(pattern, cell) for cell in some):
            text = pc.replace_substring_regex(text, pattern, replacement)
    parts = pc.extract_regex(text, DATE_AND_CLOCK)
    (codes, dates), clock = distinct(pc.struct_field(parts, 0)), pc.struct_field(parts, "clock")
    spaced = (f"{d[:4]} {d[4:6]} {d[6:]}" if d.isdigit() else d.lower() for d in dates)
    fields = [re.findall(r"q\d|\d+|[a-zà-ÿ]{3,}", date) for date in spaced]
    return codes, fields, pc.if_else(mask(pc.equal(clock, "")), "0:00", clock)


def _midnights(fields: list[list[str]], order: str | None) -> np.ndarray:
    """With one more at the end, for the empty cells."""
    return calendar(*np.array([*(_in_order(date, order) for date in fields), (0, 0, 0)], float).T)


def _in_order(fields: list[str], order: str | None) -> tuple[Any, ...]:
    """Year, month and day. `order` applies only where the fields leave it open."""
    numbers = [field for field in fields if field.isdigit()]
    if word := next((field for field in fields if not field.isdigit()), None):
        month = int(word[1]) * 3 - 2 if word[1].isdigit() else MONTHS.get(word, 0)
        day, year = ["1", *numbers][-2:]
        return (day, month, year) if len(day) == 4 else (year, month, day)
    if len(numbers) == 2:
        return *sorted(numbers, key=len, reverse=True), 1
    order = "ymd" if len(numbers[0]) == 4 else order or "dmy" * (numbers[0] == numbers[1])
    return tuple(numbers[order.index(letter)] if order else 0 for letter in "ymd")


def in_format(text: Text, pattern: str) -> Stamps:
    codes, cells = distinct(text)
    if "%V" in pattern and not re.search("%[uwaA]", pattern):  # a week is known by its Monday
        cells, pattern = [f"{cell} 1" for cell in cells], f"{pattern} %u"

    def parsed(pattern: str, exact: bool) -> np.ndarray:
        times = pd.to_datetime([*cells, ""], format=pattern, exact=exact, utc=True, errors="coerce")
        return times.to_numpy("M8[us]")[codes]

    utc, bare = parsed(pattern, exact=True), re.sub("%[zZ].*", "", pattern)
    ahead = np.nan if bare == pattern else (parsed(bare, exact=False) - utc) / duration(SECOND)
    return utc + duration(np.nan_to_num(ahead) * SECOND), ahead


def parse_clocks(text: Text, longest: float = 24) -> Stamps:
    codes, cells = distinct(text)
    intervals = [_INTERVAL.fullmatch(cell) for cell in cells]
    if len({match[2] for match in intervals if match}) > 2:  # more ends than a zone has offsets
        cells = [match[1] if match else cell for match, cell in zip(intervals, cells, strict=True)]
    micros, offsets = np.array([_clock(cell, longest) for cell in [*cells, ""]]).T
    return duration(micros)[codes], offsets[codes]


def _clock(cell: str, longest: float) -> tuple[float, float]:
    # A spreadsheet's time of day can come with a day of its own.
    if not (match := CLOCK.fullmatch(re.sub(r"^(1899-12-3.|1900-01-01)[ T]", "", cell))):
        return np.nan, np.nan
    hour, minute, second = (int(match[field] or 0) for field in ("hour", "minute", "second"))
    if half := (match["before"] or match["after"] or "").lower():
        hour = hour % 12 + 12 * (hour > 12 or half[0] == "p" or half in ("下午", "오후"))
    offset = _ZONE_HOURS.get(match["zone"].upper(), np.inf) * 3600 if match["zone"] else np.nan
    for sign, hours, minutes in re.findall(r"([-+])(\d\d?):?(\d\d)?$", match["offset"] or ""):
        offset = int(f"{sign}1") * (int(hours) * 3600 + int(minutes or 0) * 60)
    if hour > longest or minute > 59 or second > 60 or abs(offset) > 15 * 3600:
        return np.nan, np.nan
    fraction = int((match["fraction"] or "")[:6].ljust(6, "0"))
    return ((hour * 60 + minute) * 60 + second) * SECOND + fraction, offset
