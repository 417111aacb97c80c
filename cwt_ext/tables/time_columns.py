"""Which columns tell the time, and in which way."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError, quoted
from cwt_ext.tables import dates, time_numbers
from cwt_ext.tables.cells import Cells, Columns, Text, as_text, distinct, sample
from cwt_ext.tables.dates import NOT_A_TIME, Stamps
from cwt_ext.tables.grid import DAY, commonest, microseconds
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import MISSING, MONTHS, TIME_NAME, is_clock, is_date, is_number
from cwt_ext.tables.values import numbers_in
from cwt_ext.tables.zones import index_of

_FIELDS = {
    "year": "year|yr|yy|yyyy|jahr|jaar|année|annee|año|ano|年|年份",
    "month": "month|mon|mo|mm|monat|maand|mois|mes|mês|月|月份",
    "day": "day|dy|dd|da|tag|dag|jour|día|dia|日",
    "quarter": "quarter|qtr|quartal|trimestre|季度",
    "day_of_year": "doy|day.?of.?year|julian.?day|jday",
    "hour": "(?:hour|hr)(?:.?end(?:ing)?)?|hh|hhmm|he|stunde|uur|heure|hora|time|uhrzeit"
    "|时|小时|时间",
    "minute": "minute|min|mi|mn|mm|分|分钟",
    "second": "second|sec|ss|秒",
}
_FIELD_NAMES = {
    field: re.compile(rf"(?i)#?(?:{names})(?: ?[(\[].*|[ _]utc)?")
    for field, names in _FIELDS.items()
}
_ELAPSED = re.compile(
    r"(?i)(?:t|time|time.?stamp|zeit|elapsed.*|x_value|时间|ds)(?:[ _/]?[(\[].*|[ _/]\w{1,7})?"
)
_PAST_MIDNIGHT = re.compile(r"[ T](?:0?[1-9]|[12]\d):\d|:(?:0[1-9]|[1-5]\d)")
# These could as well be numbers or labels, so the column must be named like a time.
_FORMATS = ("%m.%Y", "%Y.%m", "%Y-%j", "%G-W%V", "%GW%V", "%d%m%Y", "%m%d%Y", "%Y%m%d%H:%M")
_PERIOD_NAME = re.compile("(?i)month|monat|week|woche|period")
_SAMPLE = 30


def mostly(test: Callable[[str], bool], cells: Cells) -> bool:
    if not isinstance(cells, pa.ChunkedArray):
        return False
    some = [cell for cell in sample(cells, _SAMPLE) if not MISSING.fullmatch(cell)]
    return sum(map(test, some)) > len(some) / 2


def holds_dates(cells: Cells) -> bool:
    return isinstance(cells, pd.DatetimeIndex) or mostly(is_date, cells)


def _is_time_of_day(cell: str) -> bool:
    return is_clock(cell) or cell.startswith(("1899-12-3", "1900-01-01 "))


def _in_format(cells: list[str], pattern: str) -> pd.DatetimeIndex:
    if "%V" in pattern:  # a week is known by its Monday
        cells, pattern = [f"{cell} 1" for cell in cells], f"{pattern} %u"
    times = pd.to_datetime(cells, format=pattern, errors="coerce")
    return pd.DatetimeIndex(times.where((times.year > 1700) & (times.year < 2200)))


def _numbers(cells: Cells) -> np.ndarray | None:
    if mostly(is_number, cells):
        cells = numbers_in(cells)
    if not isinstance(cells, np.ndarray) or not (known := np.abs(cells.astype(float)) < 1e19).any():
        return None
    return np.where(known, cells, np.nan)


class Search:
    """Looks for the time among the columns that the user named, or else among all."""

    def __init__(self, columns: Columns, asked: list[str] | None, reading: Reading) -> None:
        self.columns = {
            name: as_text(cells) if asked and isinstance(cells, pd.Categorical) else cells
            for name, cells in columns.items()
            if (name in asked if asked else name != reading.option("series"))
        }
        self.asked = bool(asked)
        self.alone = len(asked or ()) == 1
        self.roles: dict[str, str] = {}
        if asked and len(asked) > 2 and not any(map(_FIELD_NAMES["year"].fullmatch, asked)):
            in_order = ("year", "month", "day", "hour", "minute", "second")
            numeric = _numbers(columns[asked[0]])
            if numeric is not None and np.nanmax(numeric) < 10_000:
                self.roles = dict(zip(asked, in_order, strict=False))
        self.all_columns = columns
        self.reading = reading
        self.used: list[str] = []

    def find(self, dated: list[str]) -> pd.Index | None:
        if self.asked:
            dated = [name for name, cells in self.columns.items() if holds_dates(cells)]
        if self.alone:  # a date still needs its time of day
            self.columns |= {n: c for n, c in self.all_columns.items() if n not in self.columns}
        if dated := [n for n in dated if not mostly(_is_time_of_day, self.columns.get(n))]:
            return self._from_dates(dated[0] if len(dated) == 1 else max(dated, key=self._detail))
        had_no_times = self.reading.earlier("grid", {}).get("unit") == "row"
        if not self.asked and (self.reading.carried or had_no_times):
            return None  # these columns have been searched before
        candidates = list(self.columns)[: 1 if self.alone else None]
        methods = self._from_format, self._from_code, self._from_fields, self._from_clock
        for method in (*methods, self._from_elapsed):
            for name in candidates:
                if (times := method(name)) is not None:
                    return times
                self.used.clear()
        for name in candidates:
            cells = sample(as_text(self.columns[name]), _SAMPLE) if self._meant(name) else []
            if self.asked or any(len(re.findall(r"\d+", cell)) > 2 for cell in cells):
                held = quoted(cells[:2]) or "nothing"
                raise InputError(
                    f"Cannot read column {name!r} as times: it holds {held}. "
                    "Write them like 2024-01-31 18:00, or pass --time none to take rows as steps."
                )
        return None

    def _meant(self, name: str) -> bool:
        return self.asked or bool(TIME_NAME.search(name))

    def _is_first(self, name: str) -> bool:
        return name == next(iter(self.columns))

    def _detail(self, name: str) -> tuple[bool, int]:
        """Of several date columns, an index wins, and then the one that tells most rows apart."""
        cells: Text = self.columns[name]
        is_index = self._is_first(name) and isinstance(cells, pd.DatetimeIndex)
        count = len(cells.unique())
        return is_index and count == len(cells), round(20 * count / len(cells))

    def _from_dates(self, name: str) -> pd.Index:
        cells: Text = self.columns[name]
        self.used.append(name)
        if isinstance(cells, pd.DatetimeIndex):
            if cells.tz or (microseconds(cells)[cells.notna()] % DAY).any():
                return cells
            clocks = self._clocks(repeated=not cells.is_unique)
            return cells if clocks is None else self._index(dates.plus(microseconds(cells), clocks))
        clocks = None
        if not mostly(lambda cell: bool(_PAST_MIDNIGHT.search(cell)), cells):
            clocks = self._clocks(repeated=len(cells.unique()) < 0.9 * len(cells))
        if clocks is not None:  # some logs write the date once a day
            cells = pc.fill_null_forward(cells)
        return self._index(dates.parse_times(name, cells, clocks, self.reading))

    def _clocks(self, repeated: bool) -> Stamps | None:
        """The time of day from other columns. Dates that differ need none, unless it is meant."""
        for name, cells in self.columns.items():
            wanted = repeated or TIME_NAME.search(name) or (self.asked and not self.alone)
            if name not in self.used and wanted and mostly(_is_time_of_day, cells):
                self.used.append(name)
                return dates.parse_clocks(cells)
        hour = self._field("hour") if repeated or (self.asked and not self.alone) else None
        if hour is None:
            return None
        if packed := time_numbers.from_packed_clock(hour):
            return packed
        seconds = hour * 3600
        for field, size in (("minute", 60), ("second", 1)):
            if (part := self._field(field, most=60)) is None:
                break
            seconds = seconds + part * size
        return time_numbers.since_midnight(seconds)

    def _is_field(self, name: str, field: str) -> bool:
        if name in self.roles:
            return self.roles[name] == field
        return bool(_FIELD_NAMES[field].fullmatch(name))

    def _field(self, field: str, most: float = np.inf) -> np.ndarray | None:
        for name, cells in self.columns.items():
            if name not in self.used and self._is_field(name, field):
                numbers = _numbers(cells)
                if numbers is None and field == "month":
                    codes, words = distinct(as_text(cells))
                    months = [MONTHS.get(word.lower(), 13) for word in [*words, ""]]
                    numbers = np.array(months)[codes]
                if numbers is not None and 0 <= np.nanmedian(numbers) <= most:
                    self.used.append(name)
                    return numbers
        return None

    def _with_clocks(self, stamps: Stamps) -> pd.Index:
        days = stamps[0][stamps[0] != NOT_A_TIME]
        if not (days % DAY).any():
            clocks = self._clocks(repeated=len(np.unique(days)) < 0.9 * len(days))
            stamps = stamps if clocks is None else dates.plus(stamps[0], clocks)
        return self._index(stamps)

    def _from_format(self, name: str) -> pd.Index | None:
        cells = self.columns[name]
        if not isinstance(cells, pa.ChunkedArray):
            return None
        if not (self._meant(name) or _PERIOD_NAME.search(name)):
            return None
        some = sample(cells, _SAMPLE)
        fitting = [
            pattern
            for pattern in _FORMATS
            if some and list(_in_format(some, pattern).strftime(pattern)) == some
        ]
        if len(fitting) != 1:
            return None
        self.used.append(name)
        codes, spelled = distinct(cells)
        wall = microseconds(_in_format([*spelled, ""], fitting[0]))[codes]
        return self._with_clocks(dates.plus(wall, None))

    def _from_code(self, name: str) -> pd.Index | None:
        """A date packed in a number. Any first column may be one, if it advances like time."""
        meant = self._meant(name) or bool(_FIELD_NAMES["month"].fullmatch(name))
        if not (meant or self._is_first(name) or _FIELD_NAMES["day"].fullmatch(name)):
            return None
        numbers = _numbers(self.columns[name])
        if numbers is None or not (meant or _advances(numbers)):
            return None
        self.used.append(name)
        if stamps := time_numbers.from_digits(numbers, least=6 if meant else 8):
            return self._with_clocks(stamps)
        unnamed_unix = name == "column_1" and np.nanmedian(numbers) > 1e9
        ordered = self.asked or "dat" in name.lower() or _advances(numbers)
        if (
            (meant or unnamed_unix)
            and ordered
            and (count := time_numbers.from_count(numbers, name))
        ):
            self.reading.note(f"{name!r} is read as {count[1]}.")
            return self._with_clocks(count[0])
        return None

    def _from_fields(self, name: str) -> pd.Index | None:
        if not self._is_field(name, "year") or (year := self._field("year")) is None:
            return None
        year = np.where(year < 100, dates.full_year(year), year)
        if not 1000 <= np.nanmedian(year) <= 2200:
            return None
        if (month := self._field("month", most=12)) is not None:
            day = self._field("day", most=31)
            days = time_numbers.compose(year, month, 1 if day is None else day)
        elif (day := self._field("day_of_year", most=366)) is not None:
            days = time_numbers.compose(year, day_of_year=day)
        else:
            quarter = self._field("quarter", most=4)
            days = time_numbers.compose(year, 1 if quarter is None else quarter * 3 - 2)
        times = self._with_clocks(dates.plus(days, None))
        # A year or a month beside rows that come faster is a calendar input, not the time.
        coarse = day is None and not self.asked and self.reading.option("series") is None
        return None if coarse and times.nunique() < 0.9 * len(times) else times

    def _from_clock(self, name: str) -> pd.Index | None:
        if not (self._meant(name) or name in ("index", "column_1")):
            return None
        if not mostly(is_clock, self.columns[name]):
            return None
        stamps, offsets = dates.parse_clocks(self.columns[name], longest=np.inf)
        known = stamps != NOT_A_TIME
        if not known.any():
            return None
        steps = np.diff(stamps[known], prepend=stamps[known][0])
        if not self.asked and min((steps > 0).mean(), (steps < 0).mean()) > 0.26:
            return None  # durations, not a clock
        backwards = (steps < 0).sum() > (steps > 0).sum()
        stamps[known] += DAY * np.cumsum(-1 * (steps > DAY / 2) if backwards else steps < -DAY / 2)
        self.used.append(name)
        self.reading.note(f"{name!r} has no dates, so the first day is called 1970-01-01.")
        return self._index((stamps, offsets))

    def _from_elapsed(self, name: str) -> pd.Index | None:
        if not (self.asked or _ELAPSED.fullmatch(name)) or name == "T":
            return None
        numbers = _numbers(self.columns[name])
        if numbers is None or not (self.asked or _advances(numbers, evenly=0.5)):
            return None
        if np.nanmax(np.abs(numbers)) >= 2**53:
            return None  # too large to count steps in
        self.used.append(name)
        return pd.Index(numbers)

    def _index(self, stamps: Stamps) -> pd.DatetimeIndex:
        if (rows := dates.closing_midnights(stamps[0])) is not None:
            self.reading.note("Each day ends with a row at 00:00, which is read as 24:00.")
            stamps = stamps[0].copy(), stamps[1]
            stamps[0][rows] += DAY
        return index_of(stamps, self.used, self.reading)


def _advances(numbers: np.ndarray, evenly: float = 0.3) -> bool:
    """Whether numbers move one way, mostly by one step."""
    steps = np.diff(numbers[~np.isnan(numbers)])
    steps = steps[steps != 0]
    if len(steps) < 2 or abs(np.sign(steps).mean()) < 0.8:
        return False
    usual = commonest(np.sign(steps))[0] * np.median(np.abs(steps))
    return bool((np.abs(steps / usual - 1) < 0.05).mean() >= evenly)
