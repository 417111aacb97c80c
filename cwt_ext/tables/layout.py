"""Where the table starts among title, header and unit lines, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cwt_ext.errors import InputError
from cwt_ext.tables.cells import tidy, unique_names
from cwt_ext.tables.spelling import MISSING, TIME_NAME, is_clock, is_date, is_value

HEAD_ROWS = 400  # the table must start within this many rows
MOST_COLUMNS = 10_000

_UNIT_WORD = (
    r"[°º]\w?|deg ?\w?|[%‰℃-]|[kmMGµμunhcd]?(?:m|g|s|l|L|W|Wh|V|VA|A|Pa|Hz|J|N|bar)[23²³]?|t|h|K"
    r"|min|sec|rpm|pp[mb]|psi|Nm[3³]|volts?|units?|TS|RN|Avg|Smp|Tot|Min|Max"
)
_UNITS = re.compile(
    rf"\[.*\]|\(.*\)|(?:{_UNIT_WORD})(?:[/ ·](?:{_UNIT_WORD}))*|(?i:[ymdhs]{{2,4}}[-/.: ]?){{2,6}}"
)

Row = Sequence[str]


@dataclass(frozen=True)
class Layout:
    """`names` has one entry per column, empty where the file gives none.

    `width` is the usual number of cells in a row of readings.
    """

    names: list[str]
    header: int | None
    start: int
    width: int


@dataclass(frozen=True)
class _Body:
    """What the rows of readings look like."""

    width: int
    filled: set[int]
    values: set[int]
    dates: set[int]
    clocks: set[int]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "_Body":
        width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
        if width > MOST_COLUMNS:
            raise InputError(f"The table has {width:,} columns; the limit is {MOST_COLUMNS:,}.")
        body = cls(width, set(), set(), set(), set())
        for column, cells in enumerate(zip(*(r for r in rows if len(r) == width), strict=True)):
            if any(cells):
                body.filled.add(column)
            present = [cell for cell in cells if cell and not MISSING.fullmatch(cell)]
            tests = ((body.values, is_value), (body.dates, is_date), (body.clocks, is_clock))
            for found, test in tests:
                if present and sum(map(test, present)) >= len(present) / 2:
                    found.add(column)
        return body

    def words(self, row: Row) -> list[str]:
        """Words where readings belong."""
        cells = (cell for column, cell in enumerate(row) if column in self.values and cell)
        return [cell for cell in cells if not is_value(cell) and not MISSING.fullmatch(cell)]

    def holds(self, row: Row) -> bool:
        if self.dates:
            return any(is_date(cell) for column, cell in enumerate(row) if column in self.dates)
        if len(row) < len(self.filled) / 2 or TIME_NAME.search(row[0]):
            return False
        numbered = [cell for cell in row if cell]
        counts = bool(numbered) and numbered == [str(n) for n in range(len(numbered))]
        if counts and (len(row) > 2 or not row[0]):
            return False  # the header that pandas writes for unnamed columns
        values = sum(is_value(cell) for column, cell in enumerate(row) if column in self.values)
        words = len(self.words(row))
        return values > words or (not words and all(map(MISSING.fullmatch, numbered)))

    def is_headed_by(self, row: Row) -> bool:
        return len(set(self.words(row))) > max(1, len(self.values) / 2) and not self.holds(row)

    def header_score(self, row: Row) -> float:
        """How well a row would name the columns; 0 for a title."""
        cells = [cell for column, cell in enumerate(row) if cell and column in self.filled]
        if len(cells) <= len(self.filled) / 2 and (row[0] or len(row) != self.width):
            return 0
        names = [cell for cell in cells if not _UNITS.fullmatch(cell) and not is_value(cell)]
        names_time = any(TIME_NAME.search(cell) for i, cell in enumerate(row) if i in self.dates)
        fits = len(row) == self.width
        return len(cells) + len(names) + len(set(names)) + 2 * names_time + fits


def find_layout(head: Sequence[Row]) -> Layout:
    """Lay out a table from its first rows, whose cells are already stripped."""
    numbers = [number for number, row in enumerate(head) if any(row)]
    rows = [head[number] for number in numbers]
    with_values = [row for row in rows if any(map(is_value, row))]
    if not with_values:
        raise InputError("The file has no rows of readings.")
    body = _Body.of(with_values[-40:])

    def starts_table(position: int) -> bool:
        # Export details can look like readings, but then the header is still to come.
        ahead = (row for row in rows[position + 1 : position + 4] if row not in rows[:position])
        return body.holds(rows[position]) and not any(map(body.is_headed_by, ahead))

    first = next(filter(starts_table, range(len(rows))), None)
    if first is None:
        raise InputError("The file has no rows of readings that line up in columns.")
    above = range(first - 1, max(first - 12, -1), -1)
    best = max(above, key=lambda position: body.header_score(rows[position]), default=None)
    if best is None or not body.header_score(rows[best]):
        return Layout([""] * body.width, None, numbers[first], body.width)
    if not body.dates:  # a first row of words like "Shutdown" is still a step
        while first - 1 > best and len(rows[first - 1]) > 1 and _is_status(rows[first - 1]):
            first -= 1
    names = _aligned([tidy(cell) for cell in rows[best]], body)
    if best and len(rows[best - 1]) == len(names):
        names = _grouped(names, rows[best - 1])
    return Layout(names, numbers[best], numbers[first], body.width)


def _is_status(row: Row) -> bool:
    return len(set(row)) == 1 and not _UNITS.fullmatch(row[0])


def _aligned(names: list[str], body: _Body) -> list[str]:
    """Line the header up with the readings."""
    if names[0] in ("#", "%") and len(names) > body.width:
        names = names[1:]
    names[0] = re.sub(r"^[#%] +", "", names[0])
    if len(names) == max(body.filled):  # one name short
        split_time = [column for column in body.clocks if column - 1 in body.dates]
        if split_time:
            names.insert(split_time[0], "")
        elif body.dates and (0 in body.dates) != bool(TIME_NAME.search(names[0])):
            names.insert(0, "")  # R gives its row names no header
    return names


def _grouped(names: list[str], groups: Row) -> list[str]:
    """Tell repeated names apart by the group names above them."""
    repeated = {name for name, count in Counter(names).items() if name and count > 1}
    result, group = [], ""
    for name, cell in zip(names, groups, strict=True):
        group = tidy(cell) or group
        result.append(f"{group} {name}".strip() if name in repeated else name)
    return result


def column_names(names: Sequence[str]) -> list[str]:
    return unique_names(name or f"column_{number}" for number, name in enumerate(names, start=1))
