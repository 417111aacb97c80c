"""A sheet of a workbook to columns of strings."""

import io
import re
import zipfile

import pyarrow as pa
from python_calamine import CalamineWorkbook

from cwt_ext.errors import InputError, quoted
from cwt_ext.tables.cells import spell
from cwt_ext.tables.layout import HEAD_ROWS, Layout, find_layout
from cwt_ext.tables.settings import Reading

MOST_SHEET_CELLS = 50_000_000
_COVER_ROWS = 30  # a sheet of export details can look like a short table


def read_workbook(
    data: bytes, sheet: str | int | None, most_bytes: int, reading: Reading
) -> tuple[Layout, list[pa.ChunkedArray]]:
    """The named sheet, or else the first that holds a table; a short one only if all are."""
    _check_extent(data, most_bytes)
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    names = book.sheet_names
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        sheet = names[sheet]
    if sheet is None and reading.earlier("sheet") in names:
        sheet = reading.earlier("sheet")
    if sheet is not None and sheet not in names:
        raise InputError(f"There is no sheet {sheet!r}. The sheets are {quoted(names, 30)}.")
    chosen, failure = None, InputError("The workbook has no sheets.")
    for name in names if sheet is None else [str(sheet)]:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python()
        try:
            layout = find_layout([[spell(cell).strip() for cell in r] for r in rows[:HEAD_ROWS]])
        except InputError as error:
            failure = error
            continue
        if len(rows) > _COVER_ROWS:
            chosen = name, layout, rows
            break
        chosen = chosen or (name, layout, rows)
    if chosen is None:
        raise failure
    name, layout, rows = chosen
    others = [other for other in names if other != name and sheet is None]
    hint = f"; --sheet picks one of {quoted(others)}" if others else ""
    reading.note(f"Read sheet {name!r}{hint}.")
    reading.settled["sheet"] = name
    columns = zip(*rows[layout.start :], strict=True)
    return layout, [pa.chunked_array([list(map(spell, cells))]) for cells in columns]


def _check_extent(data: bytes, most_bytes: int) -> None:
    """Calamine fills a sheet's whole rectangle, and ends the process if it does not fit."""
    if not data.startswith(b"PK"):
        return
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.file_size > most_bytes or member.flag_bits & 1:
                raise InputError("The workbook is locked or too large; save its table as CSV.")
            with archive.open(member) as part:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d+)"', part.read(4096))
            if corner is not None:
                width = sum((letter - 64) * 26**n for n, letter in enumerate(corner[1][::-1]))
                if width * int(corner[2]) > MOST_SHEET_CELLS:
                    cell = (corner[1] + corner[2]).decode()
                    raise InputError(
                        f"A sheet reaches to {cell}, past the limit of {MOST_SHEET_CELLS:,} "
                        "cells. Delete stray cells, or save it as CSV."
                    )
