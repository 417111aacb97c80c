"""Columns before their meaning is known, in the four forms that the later stages take."""

import datetime as dt
import re
import unicodedata
from collections import Counter
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cwt_ext.errors import InputError

Text: TypeAlias = pa.ChunkedArray  # trimmed strings, null where empty
Cells: TypeAlias = Text | np.ndarray | pd.DatetimeIndex | pd.Categorical
Columns: TypeAlias = dict[str, Cells]

_CONTROLS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")
_DRAWS = np.random.default_rng(0).random(300)  # a stride could fall in step with a cycle
_PADDING = " \t\r\n\0\xa0\u2007\u202f\u3000\ufeff\u200b"


def columns_of(frame: pd.DataFrame, with_index: bool) -> Columns:
    """The frame's columns, and the index levels that are not plain row numbers."""
    plain = all(dtype == np.float64 for dtype in frame.dtypes.array)  # a Series each is slow
    columns = frame.to_numpy().T if plain else (_cells_of(column) for _, column in frame.items())
    labelled, index = list(zip(frame.columns.tolist(), columns, strict=True)), frame.index
    if with_index and (index.nlevels > 1 or index.dtype.kind not in "iuf"):
        for level in map(index.get_level_values, reversed(range(index.nlevels))):
            if level.name is None or level.name not in frame.columns:
                labelled.insert(0, (cast(str, level.name or "index"), _cells_of(level)))
    names = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n, _ in labelled]
    return dict(zip(numbered_apart(names), (cells for _, cells in labelled), strict=True))


def numbered_apart(names: list[str]) -> list[str]:
    """Repeats become flow.1, flow.2 and so on."""
    seen: Counter[str] = Counter()
    for name in names:
        while count := seen[name]:
            seen[name], name = count + 1, f"{name}.{count}"
        seen[name] = 1
    return list(seen)


def _cells_of(column: pd.Series | pd.Index) -> Cells:
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return cast(pd.Categorical, column.array)
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column).to_timestamp()
    if dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if dtype.kind in "biuf":
        plain = isinstance(dtype, np.dtype)
        return column.to_numpy() if plain else column.to_numpy(float, na_value=np.nan)
    if dtype.kind == "c":
        raise InputError(f"Column {column.name!r} holds complex numbers; split it in two.")
    return as_text(column)


def as_text(cells: Any) -> Text:
    if isinstance(cells, pa.ChunkedArray):
        return cells
    if isinstance(cells.dtype, pd.StringDtype):
        return trimmed(pa.array(cells))
    if cells.dtype == object:  # may be unhashable, or equal yet spelled apart, as two offsets are
        codes, uniques = np.where(pd.isna(cells), -1, np.arange(len(cells))), np.asarray(cells)
    else:
        codes, uniques = pd.factorize(cells)
    spelled = pa.array([spell(value) for value in uniques], pa.string())
    return trimmed(spelled.take(pa.array(codes, mask=codes < 0)))


def spell(value: object) -> str:
    """A cell as a text file would hold it."""
    if isinstance(value, dt.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def trimmed(strings: pa.Array | pa.ChunkedArray) -> Text:
    strings = pc.utf8_trim(strings.cast(pa.string()), _PADDING)
    strings = blanked(strings, pc.equal(strings, ""))
    return strings if isinstance(strings, pa.ChunkedArray) else pa.chunked_array([strings])


def blanked(strings: Text, where: Text) -> Text:
    return pc.if_else(where, None, strings) if pc.any(where).as_py() else strings


def mask(booleans: Text) -> np.ndarray:
    return booleans.fill_null(False).to_numpy()


def distinct(text: Text) -> tuple[np.ndarray, list[str]]:
    """Each cell's position among the distinct cells (-1 if empty), and those cells."""
    encoded = pc.dictionary_encode(text).combine_chunks()
    return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()


def codes_of(cells: Any) -> np.ndarray:
    """A number from 0 for each distinct cell, or -1."""
    cells = pd.arrays.ArrowExtensionArray(cells) if isinstance(cells, pa.ChunkedArray) else cells
    return pd.factorize(cells)[0]


def count_filled(columns: Columns) -> Any:
    """The number of cells in each row."""
    each = (mask(c.is_valid()) if hasattr(c, "is_valid") else pd.notna(c) for c in columns.values())
    return sum(filled.astype(np.int16) for filled in each)


def sample(text: Text, size: int) -> list[str]:
    """Filled cells from all along the column."""
    text = text.drop_null()
    rows = np.sort(_DRAWS[:size] * len(text)).astype(int).tolist()
    return [text[row].as_py() for row in rows] if len(text) > size else text.to_pylist()


def select(cells: Cells, wanted: np.ndarray) -> Cells:
    return cells.filter(wanted) if isinstance(cells, pa.ChunkedArray) else cells[wanted]


def tidy(text: str) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return unicodedata.normalize("NFC", " ".join(_CONTROLS.sub(" ", text).strip(_PADDING).split()))


def printable(label: Any) -> Any:
    return tidy(label) if isinstance(label, str) and _CONTROLS.search(label) else label


def to_labels(cells: Any) -> pd.Categorical:
    """Any column as labels, taken as they are."""
    is_text = isinstance(cells, pd.Categorical) and cells.categories.inferred_type == "string"
    if is_text and not _CONTROLS.search("".join(cells.categories.tolist())):
        return cells
    codes, labels = distinct(as_text(cells))
    return categorical(codes, [tidy(label) for label in labels])


def categorical(codes: np.ndarray, labels: list[str | None]) -> pd.Categorical:
    known: Any = pd.Index(sorted({label for label in labels if label}), dtype=str)
    return pd.Categorical.from_codes(known.get_indexer(pd.Index([*labels, ""]))[codes], known)
