"""A file to raw columns."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import python_calamine

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import Columns, trimmed
from cwt_ext.tables.delimited import read_delimited
from cwt_ext.tables.layout import Layout, column_names
from cwt_ext.tables.settings import Reading
from cwt_ext.tables.stray_rows import without_stray_rows
from cwt_ext.tables.workbooks import read_workbook

MOST_BYTES = 2 << 30

_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DAMAGE = (
    OSError,
    EOFError,
    NotImplementedError,
    csv.Error,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
    python_calamine.CalamineError,
)


def read_file(
    path: Path, encoding: str | None, sheet: str | int | None, reading: Reading
) -> Columns | pd.DataFrame:
    try:
        content = _unpacked(path)
        magic = content.getvalue()[:4]
        if magic == b"PAR1":
            return _read_parquet(content.getvalue())
        if path.suffix.lower() in _WORKBOOKS and magic.startswith((b"PK", b"\xd0\xcf")):
            layout, strings = read_workbook(content.getvalue(), sheet, MOST_BYTES, reading)
        elif sheet is not None:
            raise InputError(f"--sheet is for workbooks, and {quoted([path.name])} is not one.")
        else:
            reading.settled["encoding"] = encoding = encoding or reading.earlier("encoding")
            layout, strings = read_delimited(content, encoding, reading)
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"Cannot read {str(path)!r}: {cause}.") from error
    return _named_columns(layout, strings, reading)


def _unpacked(path: Path) -> io.BytesIO:
    suffix = path.suffix.lower()
    if path.stat().st_size <= MOST_BYTES:
        unpack = _open_zip if suffix == ".zip" else _UNPACKERS.get(suffix, open)
        buffer = io.BytesIO()
        with unpack(path, "rb") as stream:
            while buffer.tell() <= MOST_BYTES and (block := stream.read(1 << 24)):
                buffer.write(block)
        if buffer.tell() <= MOST_BYTES:
            return io.BytesIO(buffer.getvalue())
    raise InputError(
        f"{quoted([path.name])} holds more than the limit of {MOST_BYTES / 2**30:g} GiB."
    )


def _open_zip(path: Path, mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise InputError(f"Unpack {quoted([path.name])} first: it is not one unlocked file.")
        return archive.open(members[0])


def _read_parquet(data: bytes) -> pd.DataFrame:
    try:
        return pd.read_parquet(pa.BufferReader(data))
    except (ValueError, KeyError, TypeError) as error:  # pandas trusts the file's own metadata
        raise OSError(f"damaged Parquet ({error})") from error


def _named_columns(layout: Layout, strings: list[pa.ChunkedArray], reading: Reading) -> Columns:
    if layout.header is None:
        reading.note("There is no header, so the columns are named by position.")
    if skipped := layout.start - (layout.header is not None):
        reading.note(f"Skipped {counted(skipped, 'title, unit or empty line')} above the readings.")
    given = layout.names + [""] * (len(strings) - len(layout.names))
    rows = len(strings[0])
    columns: Columns = {}
    for header, name in zip(given, column_names(given), strict=True):
        text = trimmed(strings.pop(0) if strings else pa.nulls(rows))
        if header or text.null_count < rows:
            columns[name] = text
    if not columns:
        raise InputError("The file has no rows of readings.")
    return without_stray_rows(columns, reading)
