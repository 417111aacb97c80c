"""Where the table starts among title, header and unit lines, and what its columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cwt_ext.errors import InputError, quoted
from cwt_ext.tables.cells import tidy
from cwt_ext.tables.draft import check_size
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MISSING, TIME_NAME, is_clock, is_date, is_value

HEAD_ROWS = 400  # the table must start within this many rows

_UNIT_WORD = (
    r"[°º]\w?|deg ?\w?|[%‰℃-]|[kmMGµμunhcd]?(?:m|g|s|l|L|W|Wh|V|VA|A|Pa|Hz|J|N|bar)[23²³]?|t|h|K"
    r"|min|sec|rpm|pp[mb]|psi|Nm[3³]|volts?|units?|TS|RN|Avg|Smp|Tot|Min|Max"
)
_UNITS = re.compile(
    rf"\[.*\]|\(.*\)|(?:{_UNIT_WORD})(?:[/ ·](?:{_UNIT_WORD}))*|(?i:[ymdhs]{{2,4}}[-/.: ]?){{2,6}}"
)

Row = list[str]


class _Body:
    """What the rows of readings look like: the columns that hold values, dates and clocks."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
        check_size(0, self.width)
        columns = list(zip(*(row for row in rows if len(row) == self.width), strict=True))
        self.filled = {n for n, cells in enumerate(columns) if any(cells)}
        self.firsts = set(columns[0])
        present = [[c for c in cells if c and not MISSING.fullmatch(c)] for cells in columns]
        self.values, self.dates, self.clocks = (
            {n for n, cells in enumerate(present) if 2 * sum(map(test, cells)) >= len(cells) > 0}
            for test in (is_value, is_date, is_clock)
        )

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
        if numbered == [str(n) for n in range(len(numbered))] and (len(row) > 2 or not row[0]):
            return False  # the header that pandas writes for unnamed columns
        values = sum(is_value(cell) for column, cell in enumerate(row) if column in self.values)
        words = len(self.words(row))
        return values > words or (not words and all(map(MISSING.fullmatch, numbered)))

    def is_headed_by(self, row: Row) -> bool:
        return len(set(self.words(row))) > max(1, len(self.values) / 2) and not self.holds(row)

    def is_other_record(self, row: Row) -> bool:
        """Whether every reading starts with one code, and this short row of words with another."""
        coded = len(self.firsts) == 1 and all(map(str.isdigit, {row[0], *self.firsts}))
        short = sum(map(bool, row)) < len(self.filled) / 2
        return coded and short and row[0] not in self.firsts and bool(self.words(row))

    def header_score(self, row: Row) -> float:
        """How well a row would name the columns; 0 for a title."""
        cells = [cell for column, cell in enumerate(row) if cell and column in self.filled]
        if len(cells) <= len(self.filled) / 2 and (len(row) != self.width or row[0]):
            return 0
        names = [cell for cell in cells if not _UNITS.fullmatch(cell) and not is_value(cell)]
        names_time = any(TIME_NAME.search(cell) for i, cell in enumerate(row) if i in self.dates)
        return len(cells) + len(names) + len(set(names)) + 2 * names_time + (len(row) == self.width)

    def names(self, row: Row, spaced: str | None) -> Row:
        """A row lined up with the readings. Only with a name for each do spaces show where."""
        for cells in [row] if spaced is None else [row, re.split(r"\s{2,}|\t", spaced.strip())]:
            names = [tidy(cell) for cell in cells]
            if names[0] in ("#", "%") and len(names) > (1 if spaced else self.width):
                names = names[1:]
            names[0] = re.sub(r"^[#%] +", "", names[0])
            if len(names) == max(self.filled):  # one name short
                if split_time := [column for column in self.clocks if column - 1 in self.dates]:
                    names.insert(split_time[0], "")
                elif self.dates and (0 in self.dates) != bool(TIME_NAME.search(names[0])):
                    names.insert(0, "")  # R gives its row names no header
            if spaced is None or max(self.values, default=0) < len(names) <= self.width:
                return names
        return []


def infer_layout(head: Mapping[int, Row], spec: Spec, spaced: Mapping[int, str] | None) -> Spec:
    """`head` has the first rows by line, and `spaced` their text if spaces separate the cells."""
    lines = [line for line, row in head.items() if any(row)]
    rows = [head[line] for line in lines]
    with_values = [row for row in rows if any(map(is_value, row))]
    if not with_values:
        raise InputError(f"The file has no rows of readings in {HEAD_ROWS} lines; see `skip_rows`.")
    body = _Body(with_values[-40:])

    def starts_table(at: int) -> bool:
        # Export details can look like readings, but then the header is still to come.
        ahead = (row for row in rows[at + 1 : at + 4] if row not in rows[:at])
        return body.holds(rows[at]) and not any(map(body.is_headed_by, ahead))

    def names_at(at: int) -> Row:
        return body.names(rows[at], None if spaced is None else spaced[lines[at]])

    count, from_top = spec.option("header"), "skip_rows" in spec.told
    first = next(filter(starts_table, range(len(rows))), None if count is None else 0)
    if first is None:
        raise InputError("No rows of readings line up in columns; see `sep` and `header`.")
    if other := next(filter(body.is_other_record, rows[first:]), None):
        raise InputError(
            f"The file mixes kinds of record, starting with {quoted([*body.firsts, other[0]])}. "
            "That layout is not supported: export a table with one row for each time."
        )
    above = range(first - 1, max(first - 12, -1), -1)
    scores = {
        at: body.header_score(names_at(at) and (names_at(at) if spaced else rows[at]))
        for at in above
    }
    top = best = max((at for at in above if scores[at]), key=scores.__getitem__, default=first)
    names = names_at(best) if best < first else []
    if count is None and not names and spec.is_new and rows[first] == ["0", "1"]:
        raise InputError(
            "The first row, 0 and 1, could be names or readings; set `header` to 1 or 0."
        )
    found = int(best < first)
    for at in (best - 1, best + 1) if len(set(names)) < len(names) else ():
        beside = (
            0 <= at < first and abs(lines[at] - lines[best]) == 1 and len(rows[at]) == len(names)
        )
        if beside and not any(map(is_date, rows[at])):
            joined = _joined([rows[at], names] if at < best else [names, rows[at]])
            apart = [
                j if n and names.count(n) > 1 else n for n, j in zip(names, joined, strict=True)
            ]
            if len(set(apart)) > len(set(names)):
                names, top, found = apart, min(at, best), 2
                break
    if count is not None:
        found, titled = count, best < first and count > 0
        top = (
            0
            if from_top
            else max(min(top if count > 1 else best, first - count), 0)
            if titled
            else first
        )
        header = [names_at(at) for at in range(top, min(top + count, len(rows)))]
        if not all(header):
            raise InputError(
                "The header's words do not match the columns; quote names with spaces."
            )
        names, after = _joined(header), range(top + count, len(rows))
        first = next((at for at in after if any(map(is_value, rows[at]))), len(rows) - 1)
        best = top + count - 1
        if first <= best:
            raise InputError("The file has no rows of readings under its `header`.")
    while names and not body.dates and first - 1 > best and _is_status(rows[first - 1]):
        first -= 1  # a first row of words like "Shutdown" is still a step
    return replace(
        spec,
        skip_rows=spec.skip_rows if from_top else lines[top],
        header=found,
        names=tuple(names or [""] * body.width),
        start=lines[first],
    )


def _is_status(row: Row) -> bool:
    return len(row) > 1 and len(set(row)) == 1 and not _UNITS.fullmatch(row[0])


def _joined(header: Sequence[Row]) -> Row:
    """Names from several rows. Above the last, a merged cell reaches over the empty ones."""
    filled: list[Iterable[str]] = [
        itertools.accumulate(r, lambda a, b: b or a) for r in header[:-1]
    ]
    columns = itertools.zip_longest(*filled, *header[-1:], fillvalue="")
    return [tidy(" ".join(parts)) for parts in columns]
