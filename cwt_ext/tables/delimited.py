"""Delimited text: its encoding, its separator and where its table starts."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import chardet
import pyarrow as pa

from cwt_ext.errors import InputError
from cwt_ext.tables.layout import HEAD_ROWS, Layout, find_layout
from cwt_ext.tables.rows import read_rows, split
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.spelling import is_value

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030"]
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_ONE_COLUMN = "\x1f"


def read_delimited(
    content: io.BytesIO, encoding: str | None, reading: Reading
) -> tuple[Layout, list[pa.ChunkedArray]]:
    """Closes `content` once it is read, which frees its memory for the columns."""
    if not content.getvalue():
        raise InputError("The file is empty.")
    encoding = encoding or _encoding_of(content.getvalue())
    try:
        text = io.TextIOWrapper(content, encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not a known text encoding.") from None
    try:
        head = [line.lstrip("\ufeff") for line in itertools.islice(text, HEAD_ROWS)]
        separator = _find_separator(head, reading.given.get("decimal"))
        reading.note(f"Read as {encoding} text, {_describe(separator)}.")
        rows, first_lines = _head_rows(head, separator)
        layout = find_layout(rows)
        if separator == " " and layout.header is not None:
            header = head[first_lines[layout.header]]
            layout = _with_spaced_names(layout, header, rows[layout.start])
        skipped = first_lines[layout.start]
        blocks = itertools.chain(["".join(head[skipped:])], _blocks_of_lines(text))
        return layout, read_rows(blocks, separator, layout, skipped, reading)
    except UnicodeError as error:
        raise InputError(
            f"Cannot read the file as {encoding!r} ({error}); set --encoding."
        ) from error


def _blocks_of_lines(text: io.TextIOWrapper) -> Iterator[str]:
    with text:
        while block := text.read(1 << 20):
            yield block + text.readline()


def _encoding_of(data: bytes) -> str:
    # Lines of plain ASCII would drown a lone "°C". Text with zero bytes has no such lines.
    lines = itertools.filterfalse(bytes.isascii, io.BytesIO(data))
    telling = data if 0 in data[:100] else b"".join(lines)
    found = chardet.detect(telling, include_encodings=_ENCODINGS, no_match_encoding=None)
    if found["encoding"] is None:
        raise InputError(
            "The file is not UTF-8, UTF-16, Windows-1252 or GBK text, a workbook or Parquet. "
            "If it is text, name its encoding with --encoding."
        )
    return found["encoding"]


def _describe(separator: str) -> str:
    if separator == _ONE_COLUMN:
        return "in one column"
    return f"separated by {_SEPARATORS.get(separator, repr(separator))}"


def _find_separator(head: Sequence[str], decimal: str | None) -> str:
    """The separator that leaves the most digits inside well-formed numbers and dates."""
    if head and (declared := re.match(r'(?i)"?sep=([\t !#-/:-@\\^|~])', head[0])):
        return declared[1]
    lines = [line for line in head if re.search(r"\d", line)][-20:]
    if all(re.fullmatch(r"[-+]?\d+(,\d+)?", line.strip()) for line in lines[1:]):
        words = [line for line in head if re.search(r"[^\W\d]", line)]
        if decimal == "," or (words and "," not in words[-1]):
            return _ONE_COLUMN  # with decimal commas
    unquoted = [re.sub(r'"[^"]*"', '""', line).strip(" \n") for line in lines]
    best, best_score = _ONE_COLUMN, -1.0
    for separator in _SEPARATORS:
        if not lines or sum(separator in line for line in unquoted) < len(lines) / 2:
            continue
        if separator == " " and any(_is_header(line, best, lines[-1]) for line in head):
            continue
        cells = (cell for line in lines for cell in next(split([line], separator)))
        values = "".join(cell for cell in cells if is_value(cell.strip()))
        score = sum(map(str.isdigit, values))
        if score > 1.5 * best_score:  # spaces and commas also occur inside cells
            best, best_score = separator, score
    return best


def _is_header(line: str, separator: str, last: str) -> bool:
    fits = line.count(separator) == last.count(separator) > 0
    return fits and not re.search(r"\d[ ,;]|[ ,;]\d", line)


def _head_rows(head: Sequence[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line on which each starts: a quoted cell can span lines."""
    rows, first_lines, line = [], [], 0
    while line < len(head):
        closing = (
            end for end in range(line + 1, line + 5) if "".join(head[line:end]).count('"') % 2 == 0
        )
        end = next(closing, line + 1)
        spanned = list(split(head[line:end], separator))
        rows.append([cell.strip() for cell in spanned[0]])
        first_lines.append(line)
        line = end if len(spanned) == 1 else line + 1
    return rows, first_lines


def _with_spaced_names(layout: Layout, header: str, first_row: Sequence[str]) -> Layout:
    """Names that hold spaces are set apart by wider gaps."""
    if len(layout.names) <= len(first_row):
        return layout
    names = re.split(r"\s{2,}|\t", header.strip())
    if len(names) == len(first_row) - 1 and ":" in first_row[1]:
        names.insert(1, "")
    if len(names) != len(first_row):
        raise InputError(
            f"The header has {len(layout.names)} words but the first row has {len(first_row)} "
            "cells. Put quotes around names that hold spaces."
        )
    return replace(layout, names=names)
