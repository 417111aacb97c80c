"""Delimited text: its encoding, its separator and where its table starts."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import chardet
import pyarrow as pa

from cwt_ext.errors import InputError
from cwt_ext.tables.draft import Draft, check_size
from cwt_ext.tables.io.layout import HEAD_ROWS, infer_layout
from cwt_ext.tables.io.lines import LONGEST_LINE, read_lines, split
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.spelling import is_value

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030"]
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_ONE_COLUMN = "\x1f"


def infer(draft: Draft, spec: Spec) -> Spec:
    data, skipped = draft.file, spec.option("skip_rows") or 0
    if not data:
        raise InputError("The file is empty.")
    if not (encoding := spec.option("encoding")):
        found = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)
        encoding = found["encoding"] or "utf-8"
    head = next(_blocks(data, encoding, skipped), "").split("\n", HEAD_ROWS)[:HEAD_ROWS]
    sep = spec.option("sep") or _find_separator(head, spec)
    how = f"separated by {_SEPARATORS.get(sep, repr(sep))}"
    draft.note(f"Read as {encoding} text, {'in one column' if sep == _ONE_COLUMN else how}.")
    rows = {skipped + line: row for line, row in _head_rows(head, sep)}
    spaced = dict(enumerate(head, skipped)) if sep == " " else None
    return infer_layout(rows, replace(spec, encoding=encoding, sep=sep), spaced)


def read(draft: Draft, spec: Spec) -> list[pa.ChunkedArray]:
    check_size(draft.file.count(b"\n") or draft.file.count(b"\r"), len(spec.names))
    blocks = _blocks(draft.file, spec.encoding, spec.start)
    draft.file = None  # so that its memory is free for the columns, once the blocks are read
    return read_lines(blocks, draft, spec)


def _blocks(data: bytes, encoding: str | None, skipped: int) -> Iterator[str]:
    """The text after `skipped` lines, in pieces that hold whole lines."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding)
        next(itertools.islice(text, skipped, skipped), None)
        while block := text.read(1 << 20):
            yield (block + text.readline(LONGEST_LINE)).replace("\ufeff", "")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"The file is not {encoding!r} text ({error}); set `encoding`.") from None


def _find_separator(head: Sequence[str], spec: Spec) -> str:
    """The separator that leaves the most digits inside well-formed numbers and dates."""
    if declared := re.match(r'(?i)"?sep=([\t !#-/:-@\\^|~])', head[0]):
        return declared[1]
    lines = [line[:2000] for line in head if re.search(r"\d", line)][-20:]
    if all(re.fullmatch(r"[-+]?\d+(,\d+)?", line.strip()) for line in lines[1:] or lines):
        title = [line for line in head if re.search(r"[^\W\d]", line)][-1:]
        if spec.option("decimal") == "," or (title and "," not in title[0]):
            return _ONE_COLUMN  # with decimal commas
        if lines and not spec.grid and re.search(r"(?m),0\d+$|[^\d\s], ", "\n".join(head)):
            advice = "Pass `decimal=','` for one column, or `sep=','` for two."
            raise InputError(f"{lines[-1].strip()!r} could be one number or two. {advice}")
    unquoted = [re.sub(r'"[^"]*"', '""', line).strip(" ") for line in lines]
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


def _head_rows(head: Sequence[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts: a quoted cell can span lines."""
    line = 0
    while line < len(head):
        ends = range(line + 1, line + 5)
        end = next((n for n in ends if "".join(head[line:n]).count('"') % 2 == 0), line + 1)
        spanned = list(split((text + "\n" for text in head[line:end]), separator))
        yield line, [cell.strip() for cell in spanned[0]]
        line = end if len(spanned) == 1 else line + 1
