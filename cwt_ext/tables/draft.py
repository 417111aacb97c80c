"""A table on its way through the stages of reading, and the limits on its size."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.tables.cells import Columns, select
from cwt_ext.tables.spec import Spec

MOST_CELLS = 250_000_000
MOST_COLUMNS = 10_000


@dataclass
class Draft:
    """Each stage's `infer` only looks at it and takes notes, and its `apply` moves it on."""

    given: Collection[str]  # the options of this very call, `like` among them
    file: Any = None  # bytes of text, or a workbook
    carried: Spec | None = None  # the spec of the reading that made the frame
    notes: list[str] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)
    index: pd.Index | None = None  # a frame's own
    times: Any = None
    offsets: np.ndarray | None = None  # seconds ahead of UTC, where the times state them
    series: np.ndarray | None = None  # a number for each series
    order: np.ndarray | None = None  # times are sorted; cells follow once they are numbers
    own_rows: dict[str, np.ndarray] = field(default_factory=dict)  # of each pivoted column
    spans: list[slice] = field(default_factory=list)
    unfinished: dict[str, list[int]] = field(default_factory=dict)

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
        self.index = None

    def rows_of(self, column: str) -> np.ndarray | slice:
        return self.own_rows.get(column, slice(None))


def check_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"The table has {columns:,} columns; the limit is {MOST_COLUMNS:,}.")
    if rows * columns > MOST_CELLS:
        raise InputError(
            f"The table would have {rows * columns:,} cells or more; the limit is {MOST_CELLS:,}."
        )
