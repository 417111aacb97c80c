"""Which columns tell the time, and the role of each."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from cwt_ext.errors import InputError, no_such_column, quoted
from cwt_ext.tables.cells import Cells, Columns, as_text, codes_of, sample, select
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MISSING, MONTHS, TIME_NAME, is_clock, is_date, is_number
from cwt_ext.tables.steps import DAY, SECOND, ticks_of
from cwt_ext.tables.times import dates
from cwt_ext.tables.times.compose import UNIX, clocks_of, numbers_of, stamps_of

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


def infer(draft: Draft, spec: Spec) -> Spec:
    columns, asked, carried = draft.columns, spec.time, draft.carried or Spec()
    if absent := [name for name in asked or () if name not in columns]:
        if "time" in draft.given and carried.time != asked:
            raise no_such_column(absent[0], "for `time`", columns)
        asked = None
    dated = [name for name, cells in columns.items() if _holds_dates(cells)]
    roles: dict[str, str] = {}
    was_searched = draft.carried or (spec.grid and spec.grid.unit == "row")
    if draft.times is None and asked != () and (asked or dated or not was_searched):
        search = _Search(draft, spec, asked or ())
        roles, spec = search.find(dated), search.spec
    spec = replace(spec, time_roles=roles or carried.time_roles)
    if roles and not draft.carried and [*roles] != ["index"]:
        how = [f"{n!r}" + f" ({r})" * (r not in ("date", n.lower())) for n, r in roles.items()]
        draft.note(f"Times come from {', '.join(how)}.")
        spec = replace(spec, time=tuple(roles))
    if roles or draft.times is not None:
        dated += [name for name, cells in columns.items() if _mostly(is_clock, cells)]
    if others := [name for name in dated if name not in roles]:
        if asked is None and roles and "elapsed" not in roles.values():
            _check_shared_times(columns, others, spec)
        draft.note(f"Left out other times: {quoted(others)}.")
    if "time" in draft.given and (spare := {*(asked or ())} - {*roles, *others}):
        raise InputError(f"{quoted(sorted(spare))} cannot be used as part of the `time`.")
    return replace(spec, clocks=tuple(sorted({*carried.clocks} - {*columns} | {*roles, *others})))


def _mostly(test: Callable[[str], Any], cells: Cells) -> bool:
    some = sample(cells, 30) if isinstance(cells, pa.ChunkedArray) else []
    some = [cell for cell in some if not MISSING.fullmatch(cell)]
    return sum(bool(test(cell)) for cell in some) > len(some) / 2


def _holds_dates(cells: Cells) -> bool:
    return isinstance(cells, pd.DatetimeIndex) or _mostly(is_date, cells)


def _is_time_of_day(cell: str) -> bool:
    return is_clock(cell) or cell.startswith(("1899-12-3", "1900-01-01 "))


def _some_rows(columns: Columns, names: Iterable[str], runs: int, length: int) -> dict[str, Any]:
    """Evenly spaced runs of rows, and the last row."""
    size = len(next(iter(columns.values())))
    wanted = np.tile(np.arange(size // runs | 1) < length, 2 * runs)[:size]
    wanted[-1] = True
    return {n: columns[n] if size <= runs * length else select(columns[n], wanted) for n in names}


class _Search:
    """Gives roles to the columns that the user named, or else looks among all."""

    def __init__(self, draft: Draft, spec: Spec, asked: tuple[str, ...]) -> None:
        self.draft, self.spec, self.asked = draft, spec, asked
        # A date still needs its time of day, if it is all that was named.
        others = [n for n in draft.columns if n not in spec.keys]
        some = _some_rows(draft.columns, [*asked, *others * (len(asked) < 2)], 20, 100)
        labels = [name for name in asked if isinstance(some[name], pd.Categorical)]
        self.columns = some | {name: as_text(some[name]) for name in labels}
        self.roles: dict[str, str] = {}
        self.in_order: dict[str, str] = {}  # of fields whose names say nothing
        unnamed = len(asked) > 2 and not any(map(_NAMES["year"].fullmatch, asked))
        if unnamed and 0 <= self._numbers(asked[0]).max(initial=-1) < 10_000:
            self.in_order = dict(zip(asked, list(_FIELDS)[:6], strict=False))

    def find(self, dated: list[str]) -> dict[str, str]:
        names = list(self.asked or self.columns)
        if self.spec.time_format and self._from_told_format(names):
            return self.roles
        dated = [n for n in names if n in dated or (self.asked and _holds_dates(self.columns[n]))]
        if dated := [name for name in dated if not _mostly(_is_time_of_day, self.columns[name])]:
            return self._from_dates(max(dated, key=self._detail) if dated[1:] else dated[0])
        methods = self._from_format, self._from_code, self._from_fields, self._from_clock
        for method, name in itertools.product((*methods, self._from_elapsed), names):
            self.roles = {}
            if method(name):
                return self.roles
        for name in filter(self._meant, names):
            cells = sample(as_text(self.columns[name]), 30)
            if self.asked or any(len(re.findall(r"\d+", cell)) > 2 for cell in cells):
                raise InputError(
                    f"Cannot read column {name!r} as times: it has {quoted(cells[:2]) or 'none'}. "
                    "Give their `time_format`, or pass `time='none'` to take rows as steps."
                )
        return {}

    def _meant(self, name: str) -> bool:
        return bool(self.asked or TIME_NAME.search(name))

    def _numbers(self, name: str, whole: bool = False) -> np.ndarray:
        """Those in the sampled rows or the `whole` column; none if it is mostly other text."""
        cells = (self.draft.columns if whole else self.columns)[name]
        readable = isinstance(cells, np.ndarray) or _mostly(
            lambda cell: is_number(cell) or cell.lower() in MONTHS, as_text(cells)
        )
        return (values := numbers_of(cells))[~np.isnan(values)] if readable else np.zeros(0)

    def _wall(self) -> np.ndarray:
        """The times that the roles so far give, where they give any."""
        wall = stamps_of(self.columns, replace(self.spec, time_roles=self.roles))[0]
        return wall[~np.isnat(wall)].view(np.int64)

    def _detail(self, name: str) -> tuple[bool, int]:
        """Of several date columns, an index wins, and then the one that tells most rows apart."""
        cells = self.columns[name]
        is_index = name == next(iter(self.columns)) and isinstance(cells, pd.DatetimeIndex)
        return is_index and cells.is_unique, round(20 * len(cells.unique()) / len(cells))

    def _from_dates(self, name: str) -> dict[str, str]:
        cells, self.roles = self.columns[name], {name: "date"}
        if isinstance(cells, pd.DatetimeIndex):
            if not cells.tz:
                self._add_clock(ticks_of(cells)[cells.notna()])
            return self.roles
        if not _mostly(_PAST_MIDNIGHT.search, cells):
            self._add_clock(codes_of(cells) * DAY)
        if "date_order" not in self.draft.given:
            some = _some_rows(self.draft.columns, self.roles, 200, 1)
            clocks = clocks_of({role: some[name] for name, role in self.roles.items()})
            order = dates.infer_order(as_text(some[name]), clocks, self.spec.date_order)
            if order != self.spec.date_order:
                self.draft.note(f"Dates are read {dates.FIRST[str(order)]} first.")
                self.spec = replace(self.spec, date_order=order)
        return self.roles

    def _add_clock(self, wall: np.ndarray) -> bool:
        """The time of day from other columns. Dates that differ need none, unless it is meant."""
        spare = [] if (wall % DAY).any() else [n for n in self.columns if n not in self.roles]
        wanted = spare and (len(np.unique(wall)) < 0.9 * len(wall) or len(self.asked) > 1)
        meant = (name for name in spare if wanted or TIME_NAME.search(name))
        if name := next((n for n in meant if _mostly(_is_time_of_day, self.columns[n])), ""):
            self.roles[name] = "clock"
        elif wanted and (name := self._field("hour")):
            most = self._numbers(name, whole=True).max().item()
            if 0 < most < 1 or most >= 100:
                self.roles[name] = "part of a day" if most < 1 else "hhmm" + "ss" * (most > 2400)
            elif self.spec.periods or (most > 24 and name in (self.spec.option("time") or ())):
                self._as_period(name)
            elif self._field("minute", most=60):
                self._field("second", most=60)
        elif wanted:
            any(self._as_period(n) for n in spare if n in self.asked or self._is_field(n, "period"))
        return True

    def _as_period(self, name: str) -> bool:
        """The number of an hour, a half, a quarter or five minutes, from 1 or from 0."""
        levels = np.unique(self._numbers(name, whole=True)).tolist()
        for count, first in itertools.product((24, 48, 96, 288), (0, 1)):
            days = [[*range(first, first + n)] for n in (count, count * 25 // 24)]
            if self.spec.periods is None and levels in days:
                self.spec = replace(self.spec, periods=count, first_period=first)
        if found := bool(levels and self.spec.periods):
            self.roles[name] = "period"
        return found

    def _field(self, role: str, most: float = np.inf) -> str:
        for name in (n for n in self.columns if n not in self.roles and self._is_field(n, role)):
            if len(numbers := self._numbers(name)) and 0 <= np.median(numbers) <= most:
                self.roles[name] = role
                return name
        return ""

    def _is_field(self, name: str, role: str) -> bool:
        return self.in_order.get(name, _NAMES[role].fullmatch(name) and role) == role

    def _from_told_format(self, names: list[str]) -> bool:
        """The pattern is for the named columns together, or for any one."""
        is_told = "time_format" in self.draft.given
        texts = [(n,) for n in names if not isinstance(self.columns[n], pd.DatetimeIndex)]
        for group in filter(None, [self.asked, *texts] * bool(texts and (is_told or self.asked))):
            self.roles = dict.fromkeys(group, "pattern")
            try:
                if len(wall := self._wall()) > len(self.columns[group[0]]) / 3:
                    return self._add_clock(wall)
            except (ValueError, re.error) as error:
                raise InputError(f"`time_format` is not a strftime pattern: {error}") from None
        if is_told and len(texts) == len(names):
            raise InputError(f"No column fits `time_format={self.spec.time_format!r}`; see `time`.")
        return False

    def _from_format(self, name: str) -> bool:
        cells, meant = self.columns[name], self._meant(name) or _PERIOD_NAME.search(name)
        some = sample(cells, 30) if meant and isinstance(cells, pa.ChunkedArray) else []
        fitting = []
        for pattern in _FORMATS if some else ():
            times = pd.DatetimeIndex(dates.in_format(pa.chunked_array([some]), pattern)[0])
            if times.year.isin(range(1700, 2200)).all() and [*times.strftime(pattern)] == some:
                fitting.append(pattern)
        if len(fitting) == 1:
            self.roles[name], self.spec = "pattern", replace(self.spec, time_format=fitting[0])
        return len(fitting) == 1 and self._add_clock(self._wall())

    def _from_code(self, name: str) -> bool:
        """A date packed in a number. Any first column may be one, if it advances like time."""
        meant = self._meant(name) or self._is_field(name, "month")
        if not (meant or name == next(iter(self.columns)) or self._is_field(name, "day")):
            return False
        if not len(numbers := self._numbers(name)) or not (meant or _advances(numbers)):
            return False
        low, high = np.quantile(numbers, [0.02, 0.98])
        code = re.fullmatch(rf"(1[7-9]|2[01])(\d\d){{{2 if meant else 3},6}}", str(int(high)))
        self.roles[name] = "digits"
        if code and not (numbers % 1).any() and len(wall := self._wall()) >= 0.95 * len(numbers):
            return self._add_clock(wall)
        ranges = {role: (3e8 * SECOND / size, 4e9 * SECOND / size) for role, size in UNIX.items()}
        ranges["serial days"] = 10_000 if re.search("(?i)dat|日", name) else 32_874, 60_000
        ordered = self.asked or "dat" in name.lower() or _advances(numbers)
        meant = meant or (name == "column_1" and low > 1e9)
        for role, (least, most) in ranges.items():
            if meant and ordered and least <= low and high <= most:
                self.roles[name] = role
                return self._add_clock(self._wall())
        return False

    def _from_fields(self, name: str) -> bool:
        if not self._is_field(name, "year") or not (name := self._field("year", most=2200)):
            return False
        if self._field("month", most=12):
            day = self._field("day", most=31)
        elif not (day := self._field("day of year", most=366)):
            self._field("quarter", most=4)
        self._add_clock(self._wall())
        # A year or a month beside rows that come faster is a calendar input, not the time.
        coarse = not (day or self.asked or self.spec.keys)
        apart = not coarse or len(np.unique(wall := self._wall())) >= 0.9 * max(len(wall), 1)
        return apart and not 100 <= np.median(self._numbers(name)) < 1000

    def _from_clock(self, name: str) -> bool:
        meant = self._meant(name) or name in ("index", "column_1")
        if not meant or not _mostly(is_clock, self.columns[name]):
            return False
        steps = np.diff(dates.parse_clocks(self.columns[name], np.inf)[0]) / dates.duration(1)
        if not self.asked and min(sum(steps > 0), sum(steps < 0)) > 0.26 * (len(steps) + 1):
            return False  # durations, not a clock
        self.roles[name] = "clock"
        self.draft.note(f"{name!r} has no dates, so the first day is called 1970-01-01.")
        return True

    def _from_elapsed(self, name: str) -> bool:
        if not (self.asked or _ELAPSED.fullmatch(name)) or name == "T":
            return False
        numbers, self.roles[name] = self._numbers(name), "elapsed"
        countable = len(numbers) > 0 and np.abs(self._numbers(name, whole=True)).max() < 2**53
        return countable and (bool(self.asked) or _advances(numbers, evenly=0.5))


def _advances(numbers: np.ndarray, evenly: float = 0.3) -> bool:
    """Whether numbers move one way, mostly by one step."""
    steps = np.diff(numbers)[np.diff(numbers) != 0]
    if len(steps) < 2 or abs(np.sign(steps).mean()) < 0.8:
        return False
    return bool((np.abs(steps / np.median(steps) - 1) < 0.05).mean() >= evenly)


def _check_shared_times(columns: Columns, others: list[str], spec: Spec) -> None:
    """A trend export puts a time column before each signal, and their rows need not line up."""
    starts = [name for name in columns if name in (*spec.time_roles, *others)]
    if len(columns) >= 2 * len(starts) and list(columns)[:: len(columns) // len(starts)] == starts:
        wall = pd.Series(stamps_of(some := _some_rows(columns, starts, 20, 100), spec)[0])
        for name in (name for name in others if _holds_dates(some[name])):
            theirs = pd.Series(stamps_of(some, replace(spec, time_roles={name: "date"}))[0])
            if ((wall - theirs.drop_duplicates()).abs() > wall.diff().abs().median()).mean() > 0.1:
                raise InputError(
                    f"Each signal seems to have its own times: {name!r} differs from the first. "
                    "Export them at shared times, or name the one that holds for all with `time`."
                )
