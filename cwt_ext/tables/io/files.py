"""A file to named columns of text."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from cwt_ext.errors import InputError, counted
from cwt_ext.tables.cells import numbered_apart, printable, trimmed
from cwt_ext.tables.draft import Draft, check_bytes, check_size
from cwt_ext.tables.io import delimited, workbooks
from cwt_ext.tables.io.stray_rows import drop_stray_rows
from cwt_ext.tables.spec import Spec

_NO_DATA = re.compile(r"^__MACOSX/|\.DS_Store$|/$")  # what Finder adds to a zip, and folders
_OPEN: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DAMAGE = (OSError, EOFError, MemoryError, csv.Error, pa.ArrowException, CalamineError)
_PACKING = (zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
_METADATA = (ValueError, KeyError, TypeError, ImportError)  # pandas trusts what a file says it is


@contextmanager
def _refusing(what: str = "the file", *more: type[Exception]) -> Iterator[None]:
    """Damage that a library finds, and a lack of memory, end in one line."""
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, *more) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        raise InputError(f"Cannot read {what}: {cause.rstrip('.')}.") from error


def open_file(path: Path) -> bytes | workbooks.Workbook | pd.DataFrame:
    with _refusing(repr(str(path)), *_PACKING, *_METADATA):
        buffer, suffix = io.BytesIO(), path.suffix.lower()
        with _only_file(path) if suffix == ".zip" else _OPEN.get(suffix, open)(path, "rb") as file:
            while block := file.read(1 << 24):
                check_bytes(max(path.stat().st_size, buffer.tell() + len(block)))
                buffer.write(block)
        data = buffer.getvalue()
        if data.startswith(b"PAR1"):
            return _read_parquet(data)
        is_workbook = suffix in _WORKBOOKS and data.startswith((b"PK", b"\xd0\xcf"))
        return workbooks.Workbook(data) if is_workbook else data


def _only_file(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        if len(names := [name for name in archive.namelist() if not _NO_DATA.search(name)]) != 1:
            raise zipfile.BadZipFile(f"it holds {len(names)} files, not one; unpack it first")
        return archive.open(names[0])


def _read_parquet(data: bytes) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    about = read_metadata(pa.BufferReader(data))
    check_size(about.num_rows, about.num_columns)
    check_bytes(sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups)))
    frame = pd.read_parquet(pa.BufferReader(data)).rename(columns=printable)
    return frame.rename_axis([*map(printable, frame.index.names)])


@_refusing()
def infer(draft: Draft, spec: Spec) -> Spec:
    is_text, earlier = isinstance(draft.file, bytes), Counter(spec.names)
    if wrong := draft.given.keys() & ({"sheet"} if is_text else {"sep"}):
        raise InputError(f"`{wrong.pop()}` is not for {'text files' if is_text else 'workbooks'}.")
    spec = (delimited if is_text else workbooks).infer(draft, spec)
    for name, count in Counter(spec.names).items():
        if name and earlier[name] not in (0, count) and any(map(spec.uses, (name, f"{name}.1"))):
            had = f"named {name!r} and the earlier one had {earlier[name]}"
            raise InputError(f"The file has {counted(count, 'column')} {had}. Name them apart.")
    if not spec.header:
        draft.note("There is no header, so the columns are named by position; see `header`.")
    if skipped := spec.start - (spec.header or 0):
        lines = counted(skipped, "title, unit or empty line")
        draft.note(f"Skipped {lines} above the readings; see `skip_rows`.")
    return spec


@_refusing()
def apply(draft: Draft, spec: Spec) -> None:
    strings = (delimited if isinstance(draft.file, bytes) else workbooks).read(draft, spec)
    draft.file, rows = None, len(strings[0])
    given = [*spec.names, *[""] * (len(strings) - len(spec.names))]
    names = numbered_apart([name or f"column_{n}" for n, name in enumerate(given, start=1)])
    for header, name in zip(given, names, strict=True):
        text = trimmed(strings.pop(0) if strings else pa.nulls(rows))
        if header or text.null_count < rows:
            draft.columns[name] = text
    if not draft.columns or not rows:
        raise InputError("The file has no rows of readings.")
    drop_stray_rows(draft)
