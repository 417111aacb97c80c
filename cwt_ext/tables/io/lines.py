"""Lines of readings to columns of strings. Arrow splits the usual rows, and `csv` the rest."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MISSING, is_value

LONGEST_LINE = 4 << 20
_DIGITS = re.compile(r"[-+]?([0-9]{1,20})([.,].*|)")
_END = "\x1e"  # a last line, which a quote that is never closed swallows


def split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def read_lines(blocks: Iterable[str], draft: Draft, spec: Spec) -> list[pa.ChunkedArray]:
    """`blocks` hold whole lines, from the first reading on."""
    separator, width = str(spec.sep), len(spec.names)
    body = _joined(blocks, separator, draft)
    some = body[: 1 << 18].decode(errors="ignore").split("\n", 400)[:-1][:400]
    widths = [len(row) for row in split(some, separator) if row] or [width]
    usual = max({*widths}, key=lambda cells: cells * widths.count(cells))
    table, odd_rows = _split(body, separator, usual, width == 1)
    remarks: list[str] = []

    def fitted(line: str) -> list[str] | None:
        """The cells of a row of another width than the header, or None for a remark."""
        row = next(split([line], separator))
        cells = row[:width] + [""] * (width - len(row))
        beyond, spaced = " ".join(row[width:]).strip(), separator == " "
        if not (spaced or beyond) and is_value(row[0].strip() if row else ""):
            return cells
        values = [is_value(cell) or bool(MISSING.fullmatch(cell)) for cell in map(str.strip, row)]
        if not any(values[:1]) and sum(values) < (width / 2 if beyond else 1):
            remarks.append(line.strip(separator + ' "\0'))
            return None
        # Spaces hide an empty cell. Words after the last number, though, have moved nothing.
        slipped = beyond and (not spaced or any(values[width:]) or not values[width - 1])
        if slipped or (spaced and len(row) < min(usual, width) and values[0] and values[-1]):
            number = spec.start + body.count(b"\n", 0, body.find(f"\n{line}\n".encode()) + 1) + 1
            raise InputError(
                f"Line {number:,} has {counted(len(row), 'cell')} but the table has {width} "
                f"columns: {quoted([line])}. Name every column, quote cells that hold the "
                "separator and write NaN between spaces, or see `sep`."
            )
        remarks.append(beyond)
        return cells

    for column in table.columns[width:]:
        filled = pc.match_substring_regex(column, r"\d" if separator == " " else r"\S")
        for row in table.filter(filled)[:100].to_pylist():
            fitted(separator.join(row.values()))
    kept = {number: cells for number, line in odd_rows.items() if (cells := fitted(line))}
    if remarks := [*filter(None, remarks)]:
        draft.note(f"Skipped {counted(len(remarks), 'remark')}: {quoted(sorted({*remarks}), 3)}.")
    if not kept:
        return table.columns[:width]
    columns = table.columns[:width] + [pa.chunked_array([[""] * len(table)])] * (width - usual)
    numbers = np.delete(np.arange(len(table) + len(odd_rows)), list(odd_rows))
    order = np.argsort(np.concatenate([numbers, list(kept)]), kind="stable")
    pairs = zip(columns, zip(*kept.values(), strict=True), strict=True)
    return [pa.chunked_array([*even.chunks, pa.array(odd)]).take(order) for even, odd in pairs]


def _joined(blocks: Iterable[str], separator: str, draft: Draft) -> bytes:
    """The lines as Arrow needs them: in UTF-8, with one space between cells and none by quotes."""
    body, before = io.BytesIO(), ""
    for block in blocks:
        if separator == " ":
            block = block.replace("\t", " ")
            while "  " in block:
                block = block.replace("  ", " ")
            block = block.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
        elif '"' in block and ' "' in block:
            block = re.sub(rf'(?m)(^|{re.escape(separator)}) +"', r'\1"', block)
        if not block.endswith("\n"):
            block = _without_cut_line(before, block, separator, draft) + "\n"
        body.write(block.encode())
        before = block
    body.write(_END.encode())
    return body.getvalue()


def _without_cut_line(before: str, block: str, separator: str, draft: Draft) -> str:
    """A file copied while the logger writes can end inside a number: 10 for 1034.5."""
    *lines, last = (before + block).rsplit("\n", 101)[-101:]
    *rows, row = (next(split([line], separator)) or [""] for line in [*lines, last])
    cell, is_short = row[-1].strip(), len(row) < min(map(len, rows[-10:]), default=0)
    if len(rows) > 2 and (is_short or last.count('"') % 2 or _is_cut_number(cell, rows)):
        draft.note(f"Skipped the last line, which is cut short: {quoted([last])}.")
        return block.removesuffix(last)
    return block


def _is_cut_number(cell: str, before: list[list[str]]) -> bool:
    """Whether it lacks decimals that every number before it has, or whole digits of their size."""
    numbers = [found.groups() for row in before if (found := _DIGITS.fullmatch(row[-1].strip()))]
    if len(numbers) < 3 or not (last := _DIGITS.fullmatch(cell)):
        return False
    decimals = {len(rest) for _, rest in numbers}
    if len(numbers) >= 30 and len(decimals) == 1 and len(last[2]) < min(decimals):
        return int(last[1]) > 0 or bool(last[2])  # some loggers write a bare 0
    return not last[2] and 0 < 5 * int(last[1]) < min(int(whole) for whole, _ in numbers[-10:])


def _split(body: bytes, sep: str, width: int, alone: bool) -> tuple[pa.Table, dict[int, str]]:
    """The rows of `width` cells, and the text of the others by their number among all."""
    odd_rows: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd_rows[row.number - 1] = row.text
        return "skip"

    names = [str(number) for number in range(width)]
    # In a lone column, an empty line is a missing reading, unless one follows every line.
    blanks = alone and bool(re.search(rb".\n.|\n{3}", body[:4096].rstrip(b"\n\x1e")))
    # With threads, Arrow does not number the rows.
    read = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=LONGEST_LINE)
    parse = pyarrow.csv.ParseOptions(delimiter=sep, invalid_row_handler=set_aside)
    parse.newlines_in_values, parse.ignore_empty_lines = b'"' in body, not blanks
    text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "utf8"), check_utf8=False)
    try:
        table = pyarrow.csv.read_csv(pa.BufferReader(body), read, parse, text)
    except pa.ArrowInvalid as error:  # a row did not fit in a block
        raise InputError("A quote is never closed, or a row is longer than 4 MiB.") from error
    if (last := odd_rows.pop(len(table) + len(odd_rows) - 1, None)) is None:
        last, table = table[-1][-1].as_py(), table[:-1]
    if last != _END:
        raise InputError(f"A quote in {quoted([last.removesuffix(_END).strip()])} is never closed.")
    return table, odd_rows
