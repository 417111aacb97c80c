"""Columns before their meaning is known, in the four forms that the later stages take."""

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable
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
_PADDING = " \t\r\n\0\xa0\u2007\u202f\u3000\ufeff\u200b"


def columns_of(frame: pd.DataFrame, with_index: bool) -> Columns:
    """The frame's columns, and the index levels that are not plain row numbers."""
    labelled = [(label, _cells_of(column)) for label, column in frame.items()]
    index = frame.index
    if with_index and (index.nlevels > 1 or index.dtype.kind not in "iuf"):
        for depth in reversed(range(index.nlevels)):
            level = index.get_level_values(depth)
            label = "index" if level.name is None else level.name
            if level.name is None or label not in frame.columns:
                labelled.insert(0, (label, _cells_of(level)))
    names = [
        " ".join(map(str, label)) if isinstance(label, tuple) else str(label)
        for label, _ in labelled
    ]
    return dict(zip(unique_names(names), (cells for _, cells in labelled), strict=True))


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
    codes, uniques = pd.factorize(cells) if cells.dtype != object else _each_alone(cells)
    spelled = pa.array([spell(value) for value in uniques], pa.string())
    return trimmed(spelled.take(pa.array(codes, mask=codes < 0)))


def _each_alone(cells: Any) -> tuple[np.ndarray, Any]:
    # Objects may be unhashable, or equal yet spelled apart, as one instant at two offsets is.
    return np.where(pd.isna(cells), -1, np.arange(len(cells))), np.asarray(cells)


def spell(value: object) -> str:
    """A cell as a text file would hold it."""
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, dt.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return str(value)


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


def sample(text: Text, size: int) -> list[str]:
    """Filled cells from all along the column."""
    text = text.drop_null()
    if len(text) > size:  # a random draw, since a stride could fall in step with a cycle
        rows = np.sort(np.random.default_rng(0).integers(len(text), size=size))
        return [text[int(row)].as_py() for row in rows]
    return text.to_pylist()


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
    categories = sorted({label for label in labels if label})
    positions = {label: position for position, label in enumerate(categories)}
    recoded = np.array([positions.get(label or "", -1) for label in [*labels, None]])
    dtype = pd.CategoricalDtype(pd.Index(categories, dtype=str))
    return pd.Categorical.from_codes(recoded[codes], dtype=dtype)


def unique_names(names: Iterable[str]) -> list[str]:
    """Number the repeats as pandas does: flow, flow.1, flow.2."""
    repeats: dict[str, int] = {}
    for name in names:
        unique = name
        while unique in repeats:
            repeats[name] += 1
            unique = f"{name}.{repeats[name]}"
        repeats[unique] = 0
    return list(repeats)
