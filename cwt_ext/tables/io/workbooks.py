"""A sheet of a workbook to columns of strings."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
from python_calamine import CalamineWorkbook

from cwt_ext.errors import InputError, quoted
from cwt_ext.tables.cells import spell
from cwt_ext.tables.draft import Draft, check_bytes
from cwt_ext.tables.io.layout import HEAD_ROWS, infer_layout
from cwt_ext.tables.spec import Spec

MOST_SHEET_CELLS = 50_000_000
_COVER_ROWS = 30  # a sheet of export details can look like a short table


class Workbook:
    def __init__(self, data: bytes) -> None:
        # Calamine fills a sheet's whole rectangle, and ends the process if it does not fit.
        for height, width in _extents(data) if data.startswith(b"PK") else ():
            if height * width > MOST_SHEET_CELLS:
                size = f"{height:,} rows and {width:,} columns, past the limit of 50 million cells"
                raise InputError(f"A sheet has {size}. Delete stray cells, or save it as CSV.")
        self.book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        self.loaded: dict[str, list[Any]] = {}

    def rows(self, name: str) -> list[Any]:
        if name not in self.loaded:
            sheet = self.book.get_sheet_by_name(name, load_merged_cells=False)
            self.loaded[name] = [[]] * (sheet.start or (0, 0))[0] + sheet.to_python()
        return self.loaded[name]


def infer(draft: Draft, spec: Spec) -> Spec:
    """The named sheet, or else the first that holds a table; a short one only if all are."""
    names, sheet, skipped = draft.file.book.sheet_names, spec.sheet, spec.option("skip_rows") or 0
    sheet = names[sheet] if isinstance(sheet, int) and 0 <= sheet < len(names) else sheet
    if "sheet" in draft.given and sheet not in names:
        raise InputError(f"There is no sheet {sheet!r}. The sheets are {quoted(names, 30)}.")
    chosen, failure = None, InputError("The workbook has no sheets.")
    for name in [str(sheet)] if sheet in names else names:
        rows = enumerate(draft.file.rows(name)[skipped : skipped + HEAD_ROWS], skipped)
        head = {line: [spell(cell).strip() for cell in row] for line, row in rows}
        try:
            found = infer_layout(head, replace(spec, sheet=name), None)
        except InputError as error:
            failure = error
            continue
        if len(head) > _COVER_ROWS:
            chosen = found
            break
        chosen = chosen or found
    if chosen is None:
        raise failure
    others = [name for name in names if name != chosen.sheet and sheet not in names]
    hint = f"; `sheet` picks one of {quoted(others)}" if others else ""
    draft.note(f"Read sheet {chosen.sheet!r}{hint}.")
    return chosen


def read(draft: Draft, spec: Spec) -> list[pa.ChunkedArray]:
    columns = zip(*draft.file.rows(str(spec.sheet))[spec.start :], strict=True)
    return [pa.chunked_array([list(map(spell, cells))]) for cells in columns]


def _extents(data: bytes) -> Iterator[tuple[int, int]]:
    """Each sheet's rows and columns, as .xlsx states them or as the repeats of .ods add up."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as part:
                xml = part.read(-1 if name == "content.xml" else 4096)
            if corner := re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d+)"', xml[:4096]):
                letters = enumerate(corner[1][::-1])
                yield int(corner[2]), sum((letter - 64) * 26**n for n, letter in letters)
            for sheet in xml.split(b"</table:table>") if name == "content.xml" else ():
                rows = sheet.split(b"</table:table-row>")
                yield _reach(sheet, b"row"), max(_reach(row, b"cell") for row in rows)


def _reach(xml: bytes, tag: bytes) -> int:
    """How many rows or cells there are, repeats included, up to the last one with a value."""
    if (last := xml.rfind(b"value-type")) < 0:
        return 0
    xml = xml[max(xml.find(b"<table:table-" + tag), 0) : xml.find(b">", last)]
    counts = re.findall((b"rows" if tag == b"row" else b"columns") + rb'-repeated="(\d+)', xml)
    return xml.count(b"<table:table-" + tag) + sum(int(count) - 1 for count in counts)
