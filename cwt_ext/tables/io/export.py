"""CSV that a spreadsheet opens without running users' text as a formula."""

import os
import re
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = re.compile(r"\t|\s*[-=+@]")
_BLOCK_CELLS = 1_000_000


def write_csv(frame: pd.DataFrame, to: str | os.PathLike[str] | IO[str]) -> None:
    """Write the columns, not the index. Text that starts like a formula gets a leading `'`.

    A back-test can have millions of rows, which Arrow spells ten times as fast as pandas.
    """
    if isinstance(to, str | os.PathLike):
        with Path(to).open("w", encoding="utf-8", newline="") as stream:
            return write_csv(frame, stream)
    to.write(",".join(map(_as_cell, frame.columns)) + "\n")
    rows = _BLOCK_CELLS // len(frame.columns) + 1
    for start in range(0, len(frame), rows):
        cells = [_spelled(column) for _, column in frame.iloc[start : start + rows].items()]
        lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
        to.write("\n".join(lines.to_pylist()) + "\n")


def _spelled(column: pd.Series) -> pa.Array:
    kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"
    if kind in "iuf":
        return pa.array(column).cast(pa.string())
    if kind == "M" and (column == (seconds := column.astype("datetime64[s]"))).all():
        return pa.array(seconds).cast(pa.string())
    codes, distinct = pd.factorize(column)
    return pa.array(map(_as_cell, distinct), pa.string()).take(pa.array(codes, mask=codes < 0))


def _as_cell(value: object) -> str:
    text = str(value).replace("\r", "\n")
    if isinstance(value, str) and _FORMULA.match(value):
        text = "'" + text
    # A spreadsheet may split at semicolons or tabs too, and a formula could start after one.
    return '"' + text.replace('"', '""') + '"' if set(text) & set('",;\t\n') else text
