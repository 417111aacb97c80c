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
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import MISSING, is_number, is_value

LONGEST_LINE = 4 << 20
_BLOCK_CELLS = 100_000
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
    table, odd_rows = _split_usual_rows(body, separator, usual, width == 1)

    def refusal(line: str, cells: int, advice: str) -> InputError:
        before = body.count(b"\n", 0, body.find(f"\n{line}\n".encode()) + 1)
        return InputError(
            f"Line {spec.start + before + 1:,} has {counted(cells, 'cell')} but the table has "
            f"{width} columns: {quoted([line])}. {advice}"
        )

    slipped = "Name every column, put quotes around cells that hold the separator, or see `sep`."
    for column in table.columns[width:]:
        beyond = pc.match_substring_regex(column, r"\d" if separator == " " else r"\S")
        if (row := pc.index(beyond, True).as_py()) >= 0:
            raise refusal(separator.join(c[row].as_py() for c in table.columns), usual, slipped)
    kept: list[int] = []
    remarks: list[str] = []

    def fitted() -> Iterator[list[str]]:
        for number, line in odd_rows.items():
            row = next(split([line], separator))
            if _is_remark(row, width):
                remarks.append(line.strip(separator + ' "\0'))
                continue
            if beyond := " ".join(row[width:]).strip():
                if separator != " " or re.search(r"\d", beyond) or not is_value(row[width - 1]):
                    raise refusal(line, len(row), slipped)
                remarks.append(beyond)  # words after the last number, so nothing has slipped
            short = len(row) < min(usual, width)
            if separator == " " and short and is_value(row[0]) and is_number(row[-1]):
                raise refusal(line, len(row), "Spaces do not show which is missing; write NaN.")
            kept.append(number)
            yield row[:width] + [""] * (width - len(row))

    cells = _in_blocks(fitted(), width)
    if remarks := [*filter(None, remarks)]:
        examples = quoted(sorted(set(remarks)), 3)
        draft.note(f"Skipped {counted(len(remarks), 'remark')}: {examples}.")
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


def _joined(blocks: Iterable[str], separator: str, draft: Draft) -> bytes:
    """The lines as Arrow needs them: in UTF-8, with one space between cells and none by quotes."""
    body = io.BytesIO()
    before = ""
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
    if len(rows) < 3:
        return block
    is_cut = len(row) < min(map(len, rows[-10:])) or last.count('"') % 2
    if is_cut or _is_cut_number(row[-1].strip(), [each[-1].strip() for each in rows]):
        draft.note(f"Skipped the last line, which is cut short: {quoted([last])}.")
        return block.removesuffix(last)
    return block


def _is_cut_number(cell: str, before: list[str]) -> bool:
    """Whether it lacks decimals that every number before it has, or whole digits of their size."""
    numbers = [found.groups() for each in before if (found := _DIGITS.fullmatch(each))]
    if len(numbers) < 3 or not (last := _DIGITS.fullmatch(cell)):
        return False
    decimals = {len(rest) for _, rest in numbers}
    if len(numbers) >= 30 and len(decimals) == 1 and len(last[2]) < min(decimals):
        return int(last[1]) > 0 or bool(last[2])  # some loggers write a bare 0
    return not last[2] and 0 < 5 * int(last[1]) < min(int(whole) for whole, _ in numbers[-10:])


def _split_usual_rows(
    body: bytes, separator: str, width: int, alone: bool
) -> tuple[pa.Table, dict[int, str]]:
    """The rows of `width` cells, and the text of the others by their number among all."""
    odd_rows: dict[int, str] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd_rows[row.number - 1] = row.text
        return "skip"

    names = [str(number) for number in range(width)]
    # In a lone column, an empty line is a missing reading, unless one follows every line.
    blanks = alone and bool(re.search(rb".\n.|\n{3}", body[:4096].rstrip(b"\n\x1e")))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            # With threads, Arrow does not number the rows.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=LONGEST_LINE),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in body,
                ignore_empty_lines=not blanks,
                invalid_row_handler=set_aside,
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
