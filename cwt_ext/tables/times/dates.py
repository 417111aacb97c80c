"""One column of dates or clock times, however it is spelled, to times."""

import datetime as dt
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.tables.cells import Text, distinct, mask, sample
from cwt_ext.tables.spelling import CLOCK, DATE_AND_CLOCK, DATE_LAST, MONTHS
from cwt_ext.tables.steps import DAY, SECOND, infer_grid

NOT_A_TIME = np.iinfo(np.int64).min

_EPOCH = dt.date(1970, 1, 1).toordinal()
_INTERVAL = re.compile(r"(\d\d?:\d\d)-(\d\d?:\d\d)")
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2},
    **{"MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}

# Microseconds on the wall clock, and seconds ahead of UTC (NaN where the cell does not say).
Stamps = tuple[np.ndarray, np.ndarray]


def parse_dates(dates: Text, clocks: Stamps | None, order: str | None) -> tuple[Stamps, bool]:
    """Dates with their own times of day or with `clocks`, and whether any were swapped back."""
    try:
        dates[:100].cast(pa.timestamp("us"))  # a cast that fails on many cells is slow to say so
        return plus(dates.cast(pa.timestamp("us")).to_numpy().view(np.int64), clocks), False
    except pa.ArrowInvalid:
        codes, fields, clock = split_dates(dates)
    clocks = clocks or parse_clocks(pc.if_else(mask(pc.equal(clock, "")), "0:00", clock))
    days = midnights(fields, order)
    stamps, swapped = plus(days[codes], clocks), _unswapped(fields, days)
    if swapped is None or evenness(mended := plus(swapped[codes], clocks)) <= evenness(stamps):
        return stamps, False
    return mended, True


def split_dates(dates: Text) -> tuple[np.ndarray, list[list[str]], Text]:
    """Each cell's position among the distinct dates, their fields, and each cell's time of day."""
    some = sample(dates, 5)
    for pattern, replacement in DATE_LAST:
        if any(re.match(pattern, cell) for cell in some):
            dates = pc.replace_substring_regex(dates, pattern, replacement)
    parts = pc.extract_regex(dates, DATE_AND_CLOCK)
    codes, cells = distinct(pc.struct_field(parts, "date"))
    return codes, [*map(_fields, cells)], pc.struct_field(parts, "clock")


def midnights(fields: list[list[str]], order: str | None) -> np.ndarray:
    """With one more at the end, for the empty cells."""
    return np.array([*(_midnight(date, order) for date in fields), NOT_A_TIME])


def in_format(text: Text, pattern: str) -> Stamps:
    codes, cells = distinct(text)
    if "%V" in pattern and not re.search("%[uwaA]", pattern):  # a week is known by its Monday
        cells, pattern = [f"{cell} 1" for cell in cells], f"{pattern} %u"

    def parsed(pattern: str, exact: bool) -> np.ndarray:
        times = pd.to_datetime([*cells, ""], format=pattern, exact=exact, utc=True, errors="coerce")
        return times.as_unit("us").asi8[codes]

    utc = parsed(pattern, exact=True)
    if not re.search("%[zZ]", pattern):
        return plus(utc, None)
    wall = np.where(utc == NOT_A_TIME, utc, parsed(re.sub("%[zZ].*", "", pattern), exact=False))
    return wall, (wall - utc) / SECOND


def _unswapped(fields: list[list[str]], days: np.ndarray) -> np.ndarray | None:
    """A spreadsheet of another locale swaps day and month where it can, and leaves the rest text.

    None unless the dates that start with their year are just those that could be swapped.
    """
    converted = [len(date) == 3 and len(date[0]) == 4 for date in fields]
    early = pd.DatetimeIndex(days[:-1].view("datetime64[us]")).day <= 12
    if all(converted) or not any(converted) or (early != converted).any():
        return None
    days = days.copy()
    for position in np.flatnonzero(converted):
        year, day, month = fields[position]
        days[position] = _midnight([year, month, day], "ymd")
    return days


def evenness(stamps: Stamps) -> float:
    """The share of their grid that the times fill."""
    known = np.unique(stamps[0][stamps[0] != NOT_A_TIME])
    times = pd.DatetimeIndex(known.view("datetime64[us]"))
    grid = infer_grid(times, None)
    return 1 if grid is None else len(times) / (np.ptp(grid.ticks(times)) / grid.stride + 1)


def closing_midnights(wall: np.ndarray) -> np.ndarray | None:
    """The rows at midnight, if each follows the evening of its own date and so means 24:00."""
    rows = np.flatnonzero(wall % DAY == 0)
    if not len(rows) or rows[0] < 2:
        return None
    late, later = wall[rows - 2], wall[rows - 1]
    on_step = (late < later) & (later + (later - late) == wall[rows] + DAY)
    return rows if (later // DAY * DAY == wall[rows]).all() and on_step.mean() > 0.5 else None


def plus(days: np.ndarray, clocks: Stamps | None) -> Stamps:
    if clocks is None:
        return days, np.full(len(days), np.nan)
    unknown = (days == NOT_A_TIME) | (clocks[0] == NOT_A_TIME)
    return np.where(unknown, NOT_A_TIME, days + clocks[0]), clocks[1]


def _fields(date: str) -> list[str]:
    if date.isdigit():
        return [date[:4], date[4:6], date[6:]]
    return re.findall(r"q\d|\d+|[a-zà-ÿ]{3,}", date.lower())


def _midnight(fields: list[str], order: str | None) -> int:
    """`order` applies only where the fields leave it open."""
    numbers = [field for field in fields if field.isdigit()]
    if len(numbers) < len(fields):
        word = next(field for field in fields if not field.isdigit())
        month = str(int(word[1]) * 3 - 2 if word[1].isdigit() else MONTHS.get(word, 0))
        day, year = ["1", *numbers][-2:]
        if len(day) == 4:
            day, year = year, day
    elif len(numbers) == 2:
        (month, year), day = sorted(numbers, key=len), "1"
    else:
        order = "ymd" if len(numbers[0]) == 4 else order
        if order is None and int(numbers[0]) != int(numbers[1]):
            return NOT_A_TIME
        year, month, day = (numbers[(order or "dmy").index(letter)] for letter in "ymd")
    try:
        date = dt.date(int(year) if len(year) == 4 else full_year(int(year)), int(month), int(day))
        return (date.toordinal() - _EPOCH) * DAY
    except ValueError:
        return NOT_A_TIME


def full_year(two_digits: Any) -> Any:
    """The latest such year that is at most ten years off."""
    latest = dt.date.today().year + 10
    return latest - (latest - two_digits) % 100


def parse_clocks(text: Text, longest: float = 24) -> Stamps:
    codes, cells = distinct(text)
    intervals = [_INTERVAL.fullmatch(cell) for cell in cells]
    if len({match[2] for match in intervals if match}) > 2:  # more ends than a zone has offsets
        cells = [match[1] if match else cell for match, cell in zip(intervals, cells, strict=True)]
    parsed = [_clock(cell, longest) for cell in cells] + [(NOT_A_TIME, np.nan)]
    since_midnight, offsets = zip(*parsed, strict=True)
    return np.array(since_midnight)[codes], np.array(offsets)[codes]


def _clock(cell: str, longest: float) -> tuple[int, float]:
    # A spreadsheet's time of day can come with a day of its own.
    match = CLOCK.fullmatch(re.sub(r"^(1899-12-3.|1900-01-01)[ T]", "", cell))
    if match is None:
        return NOT_A_TIME, np.nan
    hour, minute, second = (int(match[field] or 0) for field in ("hour", "minute", "second"))
    if half := (match["before"] or match["after"] or "").lower():
        hour = hour % 12 + 12 * (hour > 12 or half[0] == "p" or half in ("下午", "오후"))
    offset = np.nan
    if shift := match["offset"]:
        hours, minutes = re.findall(r"^[-+](\d\d?):?(\d\d)?$", shift)[0]
        offset = (int(hours) * 3600 + int(minutes or 0) * 60) * (-1 if shift[0] == "-" else 1)
    elif zone := match["zone"]:
        offset = _ZONE_HOURS.get(zone.upper(), np.inf) * 3600
    if hour > longest or minute > 59 or second > 60 or abs(offset) > 15 * 3600:
        return NOT_A_TIME, np.nan
    fraction = int((match["fraction"] or "")[:6].ljust(6, "0"))
    return ((hour * 60 + minute) * 60 + second) * SECOND + fraction, offset
