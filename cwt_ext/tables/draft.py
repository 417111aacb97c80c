"""A table on its way through the stages of reading, and the limits on its size."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.tables.cells import select
from cwt_ext.tables.spec import Spec

MOST_BYTES = 2 << 30
MOST_CELLS = 250_000_000
MOST_COLUMNS = 10_000


@dataclass
class Draft:
    """Each stage's `infer` only looks at it and takes notes, and its `apply` moves it on."""

    given: dict[str, Any]  # the options of this very call, `like` among them
    file: Any = None  # bytes of text, or a workbook
    frame: pd.DataFrame | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    carried: Spec | None = None  # the spec of the reading that made the frame
    times: Any = None
    offsets: np.ndarray | None = None  # seconds ahead of UTC, where the times state them
    series: np.ndarray | None = None  # a number for each series
    order: np.ndarray | None = None  # times are sorted; cells follow once they are numbers
    own_rows: dict[str, np.ndarray] = field(default_factory=dict)  # of each pivoted column
    spans: dict[str | None, slice] = field(default_factory=dict)
    unfinished: dict[str, list[list[str | None]]] = field(default_factory=dict)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def keep_rows(self, wanted: np.ndarray) -> None:
        if not wanted.any():
            raise InputError("The table has no readings.")
        for name, cells in self.columns.items():
            self.columns[name] = select(cells, wanted)
        self.times = None if self.times is None else self.times[wanted]
        self.offsets = None if self.offsets is None else self.offsets[wanted]
        self.frame = None

    def rows_of(self, column: str) -> np.ndarray | slice:
        return self.own_rows.get(column, slice(None))


def check_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"The file holds more than the limit of {MOST_BYTES / 2**30:g} GiB.")


def check_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"The table has {columns:,} columns; the limit is {MOST_COLUMNS:,}.")
    if (cells := rows * columns) > MOST_CELLS:
        raise InputError(f"The table has {cells:,} cells or more; the limit is {MOST_CELLS:,}.")
