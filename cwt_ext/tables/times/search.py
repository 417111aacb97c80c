"""Which columns tell the time, and the role of each."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cwt_ext.errors import InputError, no_such_column, quoted
from cwt_ext.tables.cells import Cells, Columns, as_text, sample, select
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MISSING, MONTHS, TIME_NAME, is_clock, is_date, is_number
from cwt_ext.tables.steps import DAY, SECOND, commonest, microseconds
from cwt_ext.tables.times import dates
from cwt_ext.tables.times.compose import numbers_of, stamps_of
from cwt_ext.tables.times.dates import NOT_A_TIME
from cwt_ext.tables.times.numbers import UNIX

_FIELDS = {
    "year": "year|yr|yy|yyyy|jahr|jaar|année|annee|año|ano|年|年份",
    "month": "month|mon|mo|mm|monat|maand|mois|mes|mês|月|月份",
    "day": "day|dy|dd|da|tag|dag|jour|día|dia|日",
    "hour": "(?:hour|hr)(?:.?end(?:ing)?)?|hh|hhmm|he|stunde|uur|heure|hora|time|uhrzeit"
    "|时|小时|时间",
    "minute": "minute|min|mi|mn|mm|分|分钟",
    "second": "second|sec|ss|秒",
    "quarter": "quarter|qtr|quartal|trimestre|季度",
    "day of year": "doy|day.?of.?year|julian.?day|jday",
    "period": "(?:settlement.?|trading.?)?(?:period[eo]?|interval)|sp|half.?hour",
}
_NAMES = {role: re.compile(rf"(?i)#?(?:{n})(?: ?[(\[].*|[ _]utc)?") for role, n in _FIELDS.items()}
_ELAPSED = re.compile(
    r"(?i)(?:t|time|time.?stamp|zeit|elapsed.*|x_value|时间|ds)(?:[ _/]?[(\[].*|[ _/]\w{1,7})?"
)
_PAST_MIDNIGHT = re.compile(r"[ T](?:0?[1-9]|[12]\d):\d|:(?:0[1-9]|[1-5]\d)")
# These could as well be numbers or labels, so the column must be named like a time.
_FORMATS = ("%m.%Y", "%Y.%m", "%Y-%j", "%G-W%V", "%GW%V", "%d%m%Y", "%m%d%Y", "%Y%m%d%H:%M")
_PERIOD_NAME = re.compile("(?i)month|monat|week|woche|period")
_FIRST = {"dmy": "day", "mdy": "month", "ymd": "year"}
_SAMPLE = 30


def infer(draft: Draft, spec: Spec) -> Spec:
    columns, asked = draft.columns, spec.time
    if absent := [name for name in asked or () if name not in columns]:
        if "time" in draft.given and not (draft.carried and draft.carried.time == asked):
            raise no_such_column(absent[0], "for `time`", columns)
        asked = None
    dated = [name for name, cells in columns.items() if _holds_dates(cells)]
    roles: dict[str, str] = {}
    was_searched = draft.carried or (spec.grid and spec.grid.unit == "row")
    if draft.times is None and asked != () and (asked or dated or not was_searched):
        search = _Search(draft, spec, asked)
        roles, spec = search.find(), search.spec
    if roles:
        spec = replace(spec, time_roles=roles)
        spec = replace(spec, date_order=_date_order(draft, spec))
        if not draft.carried and [*roles] != ["index"]:
            how = [f"{n!r}" + f" ({r})" * (r not in ("date", n.lower())) for n, r in roles.items()]
            draft.note(f"Times come from {', '.join(how)}.")
            spec = replace(spec, time=tuple(roles))
    elif not draft.carried:
        spec = replace(spec, time_roles={})
    if roles or draft.times is not None:
        dated += [name for name, cells in columns.items() if _mostly(is_clock, cells)]
    if others := [name for name in dated if name not in roles]:
        if asked is None and roles and "elapsed" not in roles.values():
            _check_shared_times(columns, others, spec)
        draft.note(f"Left out other times: {quoted(others)}.")
    if "time" in draft.given and (spare := {*(asked or ())} - {*roles, *others}):
        raise InputError(f"{quoted(sorted(spare))} cannot be used as part of the `time`.")
    earlier = draft.carried.clocks if draft.carried else ()
    gone = (name for name in earlier if name not in columns)
    return replace(spec, clocks=tuple(sorted({*gone, *roles, *others})))


def _mostly(test: Callable[[str], Any], cells: Cells) -> bool:
    if not isinstance(cells, pa.ChunkedArray):
        return False
    some = [cell for cell in sample(cells, _SAMPLE) if not MISSING.fullmatch(cell)]
    return sum(bool(test(cell)) for cell in some) > len(some) / 2


def _holds_dates(cells: Cells) -> bool:
    return isinstance(cells, pd.DatetimeIndex) or _mostly(is_date, cells)


def _is_time_of_day(cell: str) -> bool:
    return is_clock(cell) or cell.startswith(("1899-12-3", "1900-01-01 "))


def _some_rows(columns: Columns, runs: int, length: int) -> Columns:
    """Evenly spaced runs of rows, and the last row."""
    size = len(next(iter(columns.values())))
    if size <= 2 * runs * length:
        return dict(columns)
    wanted = np.zeros(size, bool)
    wanted[np.add.outer(np.arange(0, size - length, size // runs | 1), np.arange(length))] = True
    wanted[-1] = True
    return {name: select(cells, wanted) for name, cells in columns.items()}


class _Search:
    """Looks for the time among the columns that the user named, or else among all."""

    def __init__(self, draft: Draft, spec: Spec, asked: tuple[str, ...] | None) -> None:
        self.draft, self.spec, self.asked = draft, spec, asked or ()
        keys = (*(spec.series or ()), spec.pivot)
        names = [*self.asked, *(name for name in draft.columns if name not in keys)]
        # A date still needs its time of day, if it is all that was named.
        names = names[: len(self.asked)] if len(self.asked) > 1 else names
        self.columns = (
            _some_rows({name: draft.columns[name] for name in names}, 20, 100) if names else {}
        )
        for name in self.asked:
            if isinstance(self.columns[name], pd.Categorical):
                self.columns[name] = as_text(self.columns[name])
        self.roles: dict[str, str] = {}
        self.in_order: dict[str, str] = {}  # of fields whose names say nothing
        unnamed = len(self.asked) > 2 and not any(map(_NAMES["year"].fullmatch, self.asked))
        if unnamed and (first := self._numbers(names[0])) is not None and np.nanmax(first) < 1e4:
            self.in_order = dict(zip(self.asked, list(_FIELDS)[:6], strict=False))

    def find(self) -> dict[str, str]:
        candidates = list(self.asked or self.columns)
        if self.spec.time_format and self._from_told_format(candidates):
            return self.roles
        dated = [name for name in candidates if _holds_dates(self.columns[name])]
        if dated := [name for name in dated if not _mostly(_is_time_of_day, self.columns[name])]:
            self._from_dates(dated[0] if len(dated) == 1 else max(dated, key=self._detail))
            return self.roles
        methods = self._from_format, self._from_code, self._from_fields, self._from_clock
        for method, name in itertools.product((*methods, self._from_elapsed), candidates):
            if method(name):
                return self.roles
            self.roles.clear()
        for name in filter(self._meant, candidates):
            cells = sample(as_text(self.columns[name]), _SAMPLE)
            if self.asked or any(len(re.findall(r"\d+", cell)) > 2 for cell in cells):
                raise InputError(
                    f"Cannot read column {name!r} as times: it has {quoted(cells[:2]) or 'none'}. "
                    "Give their `time_format`, or pass `time='none'` to take rows as steps."
                )
        return {}

    def _meant(self, name: str) -> bool:
        return bool(self.asked or TIME_NAME.search(name))

    def _numbers(self, name: str, words: bool = False) -> np.ndarray | None:
        cells = self.columns[name]
        readable = isinstance(cells, np.ndarray) or _mostly(is_number, cells)
        if readable or (words and _mostly(lambda cell: cell.lower() in MONTHS, as_text(cells))):
            return None if np.isnan(values := numbers_of(cells)).all() else values
        return None

    def _wall(self) -> np.ndarray:
        """The times that the roles so far give, where they give any."""
        wall = stamps_of(self.columns, self.roles, self.spec)[0][0]
        return wall[wall != NOT_A_TIME]

    def _detail(self, name: str) -> tuple[bool, int]:
        """Of several date columns, an index wins, and then the one that tells most rows apart."""
        cells: Any = self.columns[name]
        is_index = name == next(iter(self.columns)) and isinstance(cells, pd.DatetimeIndex)
        count = len(cells.unique())
        return is_index and count == len(cells), round(20 * count / len(cells))

    def _from_dates(self, name: str) -> None:
        cells, self.roles[name] = self.columns[name], "date"
        if isinstance(cells, pd.DatetimeIndex):
            if not cells.tz:
                self._add_clock(microseconds(cells)[cells.notna()])
        elif not _mostly(_PAST_MIDNIGHT.search, cells):
            text = as_text(cells)
            self._add_time_of_day(len(text.unique()) < 0.9 * len(text))

    def _add_clock(self, wall: np.ndarray) -> bool:
        if not (wall % DAY).any():
            self._add_time_of_day(len(np.unique(wall)) < 0.9 * len(wall))
        return True

    def _add_time_of_day(self, repeated: bool) -> None:
        """From other columns. Dates that differ need none, unless it is meant."""
        wanted = repeated or len(self.asked) > 1
        spare = [name for name in self.columns if name not in self.roles]
        for name in spare:
            if (wanted or TIME_NAME.search(name)) and _mostly(_is_time_of_day, self.columns[name]):
                self.roles[name] = "clock"
                return
        if wanted and (name := self._field("hour")):
            most = np.nanmax(numbers_of(self.draft.columns[name]))
            if 0 < most < 1 or most >= 100:
                self.roles[name] = (
                    "part of a day" if most < 1 else "hhmmss" if most > 2400 else "hhmm"
                )
            elif (
                most > 24 and name in self.asked and "time" in self.spec.told
            ) or self.spec.time_roles.get(name) == "period":
                self._as_period(name)
            elif self._field("minute", most=60):
                self._field("second", most=60)
        elif wanted:
            for name in spare:
                named = name in self.asked or _NAMES["period"].fullmatch(name)
                if named and self._numbers(name) is not None and self._as_period(name):
                    return

    def _as_period(self, name: str) -> bool:
        """The number of an hour, a half, a quarter or five minutes, from 1 or from 0."""
        values = numbers_of(self.draft.columns[name])
        values = values[~np.isnan(values)]
        first = int(values.min())
        counts = [n for n in (24, 48, 96, 288) if values.max() + 1 - first in (n, n * 25 // 24)]
        if self.spec.periods is None and counts and first in (0, 1) and not (values % 1).any():
            self.spec = replace(self.spec, periods=counts[0], first_period=first)
        if self.spec.periods:
            self.roles[name] = "period"
        return bool(self.spec.periods)

    def _field(self, role: str, most: float = np.inf) -> str:
        for name in self.columns:
            if name not in self.roles and self._is_field(name, role):
                numbers = self._numbers(name, words=role == "month")
                if numbers is not None and 0 <= np.nanmedian(numbers) <= most:
                    self.roles[name] = role
                    return name
        return ""

    def _is_field(self, name: str, role: str) -> bool:
        return (
            self.in_order[name] == role
            if name in self.in_order
            else bool(_NAMES[role].fullmatch(name))
        )

    def _from_told_format(self, candidates: list[str]) -> bool:
        """The pattern may be for one column, or for two side by side."""
        is_told = "time_format" in self.draft.given
        names = [n for n in candidates if not isinstance(self.columns[n], pd.DatetimeIndex)]
        groups = [self.asked, *zip(names), *itertools.pairwise(names)]
        for group in filter(None, groups) if names and (is_told or self.asked) else ():
            self.roles = dict.fromkeys(group, "pattern")
            try:
                if len(wall := self._wall()) > len(self.columns[group[0]]) / 3:
                    return self._add_clock(wall)
            except (ValueError, re.error) as error:
                raise InputError(f"`time_format` is not a strftime pattern: {error}") from None
        if is_told and names == candidates:
            held = quoted(sample(as_text(self.columns[name]), 1) for name in names[:1])
            raise InputError(f"No column fits `time_format={self.spec.time_format!r}`: see {held}.")
        self.roles = {}
        return False

    def _from_format(self, name: str) -> bool:
        cells = self.columns[name]
        if not isinstance(cells, pa.ChunkedArray) or not (
            self._meant(name) or _PERIOD_NAME.search(name)
        ):
            return False
        some = sample(cells, _SAMPLE)

        def fits(pattern: str) -> bool:
            wall = dates.in_format(pa.chunked_array([some]), pattern)[0]
            times = pd.DatetimeIndex(wall.view("datetime64[us]"))
            return (
                1700 < times.year.min() <= times.year.max() < 2200
                and [*times.strftime(pattern)] == some
            )

        if len(fitting := [pattern for pattern in _FORMATS if some and fits(pattern)]) != 1:
            return False
        self.roles[name], self.spec = "pattern", replace(self.spec, time_format=fitting[0])
        return self._add_clock(self._wall())

    def _from_code(self, name: str) -> bool:
        """A date packed in a number. Any first column may be one, if it advances like time."""
        meant = self._meant(name) or bool(_NAMES["month"].fullmatch(name))
        if not (meant or name == next(iter(self.columns)) or _NAMES["day"].fullmatch(name)):
            return False
        if (numbers := self._numbers(name)) is None or not (meant or _advances(numbers)):
            return False
        known = numbers[~np.isnan(numbers)]
        low, middle, high = np.quantile(known, [0.02, 0.5, 0.98])
        digits = str(int(middle))
        if (
            len(digits) in (6 * meant, 8, 10, 12, 14)
            and "17" <= digits < "22"
            and not (known % 1).any()
        ):
            self.roles[name] = "digits"
            if len(wall := self._wall()) >= 0.95 * len(known):
                return self._add_clock(wall)
        ordered = self.asked or "dat" in name.lower() or _advances(numbers)
        if not ordered or not (meant or (name == "column_1" and middle > 1e9)):
            return False
        earliest = 10_000 if re.search("(?i)dat|日", name) else 32_874  # 1927, or else 1990
        ranges = {role: (3e8 * SECOND / size, 4e9 * SECOND / size) for role, size in UNIX.items()}
        for role, (least, most) in (ranges | {"serial days": (earliest, 60_000)}).items():
            if least <= low and high <= most:
                self.roles[name] = role
                return self._add_clock(self._wall())
        return False

    def _from_fields(self, name: str) -> bool:
        if not self._is_field(name, "year") or not (name := self._field("year")):
            return False
        if 100 <= (year := np.nanmedian(numbers_of(self.columns[name]))) < 1000 or year > 2200:
            return False
        if self._field("month", most=12):
            day = self._field("day", most=31)
        elif not (day := self._field("day of year", most=366)):
            self._field("quarter", most=4)
        self._add_clock(self._wall())
        # A year or a month beside rows that come faster is a calendar input, not the time.
        coarse = not (day or self.asked or self.spec.series or self.spec.pivot)
        return not coarse or len(np.unique(wall := self._wall())) >= 0.9 * max(len(wall), 1)

    def _from_clock(self, name: str) -> bool:
        meant = self._meant(name) or name in ("index", "column_1")
        if not meant or not _mostly(is_clock, self.columns[name]):
            return False
        clocks = dates.parse_clocks(as_text(self.columns[name]), np.inf)[0]
        steps = np.diff(clocks[clocks != NOT_A_TIME], prepend=0)
        if not self.asked and min((steps > 0).sum(), (steps < 0).sum()) >= 0.26 * len(steps):
            return False  # durations, not a clock
        self.roles[name] = "clock"
        self.draft.note(f"{name!r} has no dates, so the first day is called 1970-01-01.")
        return True

    def _from_elapsed(self, name: str) -> bool:
        if not (self.asked or _ELAPSED.fullmatch(name)) or name == "T":
            return False
        numbers, self.roles[name] = self._numbers(name), "elapsed"
        if numbers is None or np.nanmax(np.abs(numbers)) >= 2**53:  # too large to count steps in
            return False
        return bool(self.asked) or _advances(numbers, evenly=0.5)


def _advances(numbers: np.ndarray, evenly: float = 0.3) -> bool:
    """Whether numbers move one way, mostly by one step."""
    steps = np.diff(numbers[~np.isnan(numbers)])
    steps = steps[steps != 0]
    if len(steps) < 2 or abs(np.sign(steps).mean()) < 0.8:
        return False
    usual = commonest(np.sign(steps))[0] * np.median(np.abs(steps))
    return bool((np.abs(steps / usual - 1) < 0.05).mean() >= evenly)


def _date_order(draft: Draft, spec: Spec) -> str | None:
    """The order in which all dates exist; failing that, the only one that gives an even step."""
    name, role = next(iter(spec.time_roles.items()))
    if role != "date" or "date_order" in draft.given or isinstance(draft.columns[name], pd.Index):
        return spec.date_order
    columns = _some_rows({name: draft.columns[name] for name in spec.time_roles}, 500, 1)
    cells = as_text(columns[name]).drop_null().to_pylist()
    if (example := next((cell for cell in cells if not cell[:4].isdigit()), None)) is None:
        return spec.date_order
    fields = dates.split_dates(as_text(columns[name]))[1]
    days = {order: dates.midnights(fields, order) for order in ("dmy", "mdy", "ymd")}
    valid = {order: each[each != NOT_A_TIME] for order, each in days.items()}
    most = max(map(len, valid.values()))
    spans = {order: np.ptp(each) for order, each in valid.items() if len(each) == most > 0}
    # A two-digit year is the field that stays put, and it never comes first before a point.
    if len(spans) > 1 and "ymd" in spans:
        first, last = spans["ymd"], min(spans[order] for order in spans if order != "ymd")
        if first * 10 < last:
            spans = {"ymd": first}
        elif last or first or "." in example[:3]:
            del spans["ymd"]
    orders = list(spans)
    if all((days[order] == dates.midnights(fields, None)).all() for order in orders):
        return spec.date_order if spec.date_order in orders else None
    if len(orders) > 1 and spec.date_order in orders:
        return spec.date_order
    if len(orders) > 1:
        readings = (
            stamps_of(columns, spec.time_roles, replace(spec, date_order=o)) for o in orders
        )
        evenness = (dates.evenness(stamps) for stamps, _ in readings)
        (low, _), (high, best) = sorted(zip(evenness, orders, strict=True))[-2:]
        if high < 1.5 * low or high < 0.3:
            raise InputError(
                f"In column {name!r}, {example!r} could have the "
                f"{' or the '.join(_FIRST[order] for order in orders)} first, and no other row "
                "settles it. Pass `dayfirst=True` or `dayfirst=False`, or give the `time_format`."
            )
        orders = [best]
    draft.note(f"Dates are read {_FIRST[orders[0]]} first.")
    return orders[0]


def _check_shared_times(columns: Columns, others: list[str], spec: Spec) -> None:
    """A trend export puts a time column before each signal, and their rows need not line up."""
    starts = [name for name in columns if name in (*spec.time_roles, *others)]
    if len(columns) < 2 * len(starts) or list(columns)[:: len(columns) // len(starts)] != starts:
        return
    some = _some_rows({name: columns[name] for name in starts}, 20, 100)
    roles = [spec.time_roles, *({name: "date"} for name in others if _holds_dates(some[name]))]
    wall, *theirs = (pd.Series(stamps_of(some, r, spec)[0][0].view("M8[us]")) for r in roles)
    for (name,), times in zip(roles[1:], theirs, strict=True):
        if ((wall - times).abs() > wall.diff().abs().median()).mean() > 0.1:
            raise InputError(
                f"Each signal may have its own times, and {name!r} differs from {starts[0]!r}. "
                "Export them at shared times, or name the one that holds for all with `time`."
            )
