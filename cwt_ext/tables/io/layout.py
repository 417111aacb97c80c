"""Where the table starts among title, header and unit lines, and what its columns are called."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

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
        self.width = Counter(map(len, rows)).most_common(1)[0][0]
        check_size(0, self.width)
        columns = list(zip(*(row for row in rows if len(row) == self.width), strict=True))
        self.filled = {n for n, cells in enumerate(columns) if any(cells)}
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
    rows, count = [head[line] for line in lines], spec.option("header")
    if not (valued := [at for at, row in enumerate(rows) if any(map(is_value, row))]):
        raise InputError(f"The file has no rows of readings in {HEAD_ROWS} lines; see `skip_rows`.")
    body = _Body([rows[at] for at in valued[:-41:-1]])

    def starts_table(at: int) -> bool:
        # Export details can look like readings, but then the header is still to come.
        ahead = (row for row in rows[at + 1 : at + 4] if row not in rows[:at])
        return body.holds(rows[at]) and not any(map(body.is_headed_by, ahead))

    def names_at(at: int) -> Row:
        return body.names(rows[at], None if spaced is None else spaced[lines[at]])

    if (first := next(filter(starts_table, range(len(rows))), -1 if count is None else 0)) < 0:
        raise InputError("No rows of readings line up in columns; see `sep` and `header`.")
    _refuse_records(rows[first:], body)
    above = range(first - 1, max(first - 12, -1), -1)
    scores = {at: body.header_score(names_at(at) if spaced else rows[at]) for at in above}
    best = max(filter(scores.get, above), key=scores.__getitem__, default=first)
    header, names = range(best, min(best + 1, first)), names_at(best) if best < first else []
    if count is None and not names and not spec.grid and rows[first] == ["0", "1"]:
        raise InputError("The first row, 0 and 1, could be names; pass `header=1` or `header=0`.")
    for at in (at for at in (best - 1, best + 1) if at in above and len(header) == 1):
        if abs(lines[at] - lines[best]) == 1 and (apart := _told_apart(names, rows[at], at < best)):
            header, names = range(min(at, best), max(at, best) + 1), apart
    if count is not None:
        top = min(header.start if count > 1 else best, first - count) if names and count else first
        header = range(top := 0 if "skip_rows" in spec.told else max(top, 0), top + count)
        first = next((at for at in valued if at >= header.stop), -1)
        if first < 0 or not all(map(names_at, header)):
            raise InputError("The `header` has no readings under it, or lacks a column's name.")
        names = _joined([*map(names_at, header)])
    while names and not body.dates and first > header.stop and _is_status(rows[first - 1]):
        first -= 1  # a first row of words like "Shutdown" is still a step
    skipped = spec.skip_rows if "skip_rows" in spec.told else lines[header.start]
    spec = replace(spec, skip_rows=skipped, header=len(header), start=lines[first])
    return replace(spec, names=tuple(names or [""] * body.width))


def _is_status(row: Row) -> bool:
    return len(row) > 1 and len(set(row)) == 1 and not _UNITS.fullmatch(row[0])


def _refuse_records(rows: Sequence[Row], body: _Body) -> None:
    """Meter data starts each row of readings with one code, and short rows of words with others."""
    codes = {row[0] for row in rows if sum(map(bool, row)) >= len(body.filled) / 2}
    others = [r[0] for r in rows if r[0] not in codes and r[0].isdigit() and body.words(r)]
    if others and len(codes) == 1 and min(codes).isdigit():
        raise InputError(
            f"The file mixes kinds of record, starting with {quoted([*codes, others[0]])}. "
            "That layout is not supported: export a table with one row for each time."
        )


def _told_apart(names: Row, beside: Row, is_above: bool) -> Row | None:
    """The names, if a row of groups above them or of tickers below tells their repeats apart."""
    if len(set(names)) == len(names) or len(beside) != len(names) or any(map(is_date, beside)):
        return None
    pairs = zip(names, _joined([beside, names] if is_above else [names, beside]), strict=True)
    apart = [joined if name and names.count(name) > 1 else name for name, joined in pairs]
    return apart if len(set(apart)) > len(set(names)) else None


def _joined(header: Sequence[Row]) -> Row:
    """Names from several rows. Above the last, a merged cell reaches over the empty ones."""
    upper: Any = (itertools.accumulate(row, lambda a, b: b or a) for row in header[:-1])
    return [tidy(" ".join(p)) for p in itertools.zip_longest(*upper, *header[-1:], fillvalue="")]
