"""Lines of readings to columns of strings. Arrow splits the usual rows, and `csv` the rest."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.layout import Layout
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import MISSING, is_number, is_value

_BLOCK_CELLS = 100_000
_END = "\x1e"  # a last line, which a quote that is never closed swallows


def split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def read_rows(
    blocks: Iterable[str], separator: str, layout: Layout, skipped: int, reading: Reading
) -> list[pa.ChunkedArray]:
    """`blocks` hold whole lines, from the first reading on; `skipped` lines came before."""
    body = _joined(blocks, separator, reading)
    width, usual = len(layout.names), layout.width
    table, odd_rows = _split_usual_rows(body, separator, usual)

    def refusal(line: str, cells: int, advice: str) -> InputError:
        before = body.count(b"\n", 0, body.find(f"\n{line}\n".encode()) + 1)
        return InputError(
            f"Line {skipped + before + 1:,} has {counted(cells, 'cell')} but the table has "
            f"{width} columns: {quoted([line])}. {advice}"
        )

    slipped = "Name every column, and put quotes around cells that hold the separator."
    for column in table.columns[width:]:
        if (row := pc.index(pc.match_substring_regex(column, r"\S"), True).as_py()) >= 0:
            raise refusal(separator.join(c[row].as_py() for c in table.columns), usual, slipped)
    kept: list[int] = []
    remarks: list[str] = []

    def fitted() -> Iterator[list[str]]:
        for number, line in odd_rows.items():
            row = next(split([line], separator))
            if _is_remark(row, width):
                remarks.append(line.strip(separator + ' "\0'))
                continue
            if "".join(row[width:]).strip():
                raise refusal(line, len(row), slipped)
            short = len(row) < min(usual, width)
            if separator == " " and short and is_value(row[0]) and is_number(row[-1]):
                raise refusal(line, len(row), "Spaces do not show which is missing; write NaN.")
            kept.append(number)
            yield row[:width] + [""] * (width - len(row))

    cells = _in_blocks(fitted(), width)
    if remarks := sorted(filter(None, remarks)):
        reading.note(f"Skipped {counted(len(remarks), 'line')} of text: {quoted(remarks, 3)}.")
    columns = table.columns[:width]
    if not kept:
        return columns
    columns += [pa.chunked_array([pa.nulls(len(table), pa.string())])] * (width - usual)
    numbers = np.delete(np.arange(len(table) + len(odd_rows)), list(odd_rows))
    order = np.argsort(np.concatenate([numbers, kept]), kind="stable")
    return [
        pa.chunked_array(column.chunks + pc.list_element(cells, n).chunks).take(order)
        for n, column in enumerate(columns)
    ]


def _joined(blocks: Iterable[str], separator: str, reading: Reading) -> bytes:
    """The lines as Arrow needs them: in UTF-8, with one space between cells and none by quotes."""
    body = io.BytesIO()
    before = ""
    for block in blocks:
        block = block.replace("\ufeff", "")
        if separator == " ":
            block = block.replace("\t", " ")
            while "  " in block:
                block = block.replace("  ", " ")
            block = block.replace("\n ", "\n").replace(" \n", "\n").strip(" ")
        elif '"' in block and ' "' in block:
            block = re.sub(rf'(?m)(^|{re.escape(separator)}) +"', r'\1"', block)
        if not block.endswith("\n"):
            block = _without_cut_line(before, block, separator, reading) + "\n"
        body.write(block.encode())
        before = block
    body.write(_END.encode())
    return body.getvalue()


def _without_cut_line(before: str, block: str, separator: str, reading: Reading) -> str:
    """A file copied while the logger writes can end inside a number: 10 for 1034.5."""
    lines = (before + block).rsplit("\n", 11)[-11:]
    *usual, last = (len(next(split([line], separator))) for line in lines)
    if len(usual) > 2 and (last < min(usual) or lines[-1].count('"') % 2):
        reading.note(f"Skipped the last line, which is cut short: {quoted(lines[-1:])}.")
        return block.removesuffix(lines[-1])
    return block


def _split_usual_rows(body: bytes, separator: str, width: int) -> tuple[pa.Table, dict[int, str]]:
    """The rows of `width` cells, and the text of the others by their number among all."""
    odd_rows: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd_rows[row.number - 1] = row.text
        return "skip"

    names = [str(number) for number in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            # With threads, Arrow does not number the rows.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 << 20),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=b'"' in body, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid as error:  # a row did not fit in a block
        raise InputError("A quote is never closed, or a row is longer than 4 MiB.") from error
    if len(table) + len(odd_rows) - 1 in odd_rows:
        last = odd_rows.popitem()[1]
    else:
        last, table = table[-1][-1].as_py(), table[:-1]
    if last != _END:
        raise InputError(f"A quote in {quoted([last.removesuffix(_END).strip()])} is never closed.")
    return table, odd_rows


def _is_remark(row: list[str], width: int) -> bool:
    """Text with no readings, or a sentence with more parts than the table has columns."""
    values = (is_value(cell) or bool(MISSING.fullmatch(cell)) for cell in map(str.strip, row))
    if next(values, False):
        return False
    return sum(values) < width / 2 if "".join(row[width:]).strip() else not any(values)


def _in_blocks(rows: Iterator[list[str]], width: int) -> pa.ChunkedArray:
    """So that only a few rows at a time are Python's strings."""
    kind = pa.list_(pa.string(), width)
    blocks = iter(lambda: list(itertools.islice(rows, _BLOCK_CELLS // width + 1)), [])
    return pa.chunked_array([pa.array(block, kind) for block in blocks], kind)
