"""The way in: a file, or any data frame, to a table on a regular grid."""

import hashlib
import os
from bisect import bisect
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted, no_such_column
from cwt_ext.tables.cells import Columns, columns_of, select
from cwt_ext.tables.grid import Grid
from cwt_ext.tables.markers import blank_non_readings
from cwt_ext.tables.placing import (
    Placement,
    check_cells,
    choose_grid,
    place,
    spread,
    unfinished_periods,
)
from cwt_ext.tables.series import find_series
from cwt_ext.tables.settings import Options, Reading
from cwt_ext.tables.timeline import take_times
from cwt_ext.tables.values import Values, to_categories, to_values


@dataclass(frozen=True)
class Table:
    """A frame on a regular grid, and how it got there.

    Columns are float64 or categories, with NaN where nothing was observed. Rows are sorted by
    series and then time, and `spans` gives the rows of each series (one, None, in a wide table).
    `settings` can be saved as JSON; pass it as `like` to read later rows the same way.
    """

    frame: pd.DataFrame
    grid: Grid
    series: str | None
    spans: dict[str | None, slice]
    notes: tuple[str, ...]
    settings: dict[str, Any]

    @cached_property
    def columns(self) -> dict[str, Any]:
        """Each column as an array. On a short table, asking pandas each time is most of a job."""
        return {str(name): column.values for name, column in self.frame.items()}

    @property
    def keys(self) -> tuple[str, ...]:
        return () if self.series is None else (self.series,)

    @cached_property
    def digest(self) -> str:
        return digest(self.frame, self.series)

    def is_unfinished(self, column: str, series: str | None, row: int) -> bool:
        """Whether the resampled `row` is the mean of just the first part of its period."""
        periods = self.settings["unfinished"].get(column)
        return bool(periods) and [series, str(self.frame.index[row])] in periods


def digest(frame: pd.DataFrame, series: str | None = None) -> str:
    """A hash of a frame's times, zone, names and values."""
    rows = pd.util.hash_pandas_object(frame).to_numpy().tobytes()
    zone = [str(frame.index.tz)] if getattr(frame.index, "tz", None) else []
    return hashlib.sha256(rows + repr([*frame.columns, series, *zone]).encode()).hexdigest()


def read_table(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    sheet: str | int | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Read delimited text, a workbook or Parquet onto a regular grid, with NaN for missing.

    `as_table(frame).notes` tells how the file was read and repaired. A file that is ambiguous or
    cannot be read raises `InputError`, which names the cause and the option that settles it.
    """
    from cwt_ext.tables.files import read_file  # a serving loop needs no file formats

    reading = Reading.start(options)
    content = read_file(Path(path).expanduser(), encoding, sheet, reading)
    if isinstance(content, pd.DataFrame):
        return as_table(content, **options).frame
    return _build(content, None, reading).frame


def as_table(frame: Any, **options: Unpack[Options]) -> Table:
    """Bring any frame to the form that `read_table` gives, without changing it."""
    if isinstance(frame, str | os.PathLike):
        frame, options = read_table(frame, **options), {"like": options.get("like")}
    if isinstance(frame, Table):
        if not options:
            return frame
        frame = frame.frame
    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"Expected a DataFrame, not {type(frame).__name__}; read_table reads files."
        )
    if frame.empty:
        raise InputError("The table has no rows." if len(frame.columns) else "The table is empty.")
    return _build(columns_of(frame), frame, Reading.start(options, frame))


def _build(columns: Columns, source: pd.DataFrame | None, reading: Reading) -> Table:
    index = None if source is None else source.index
    before = dict(columns) if reading.carried else {}
    size = len(next(iter(columns.values())))
    check_cells(size * len(columns))
    times = take_times(columns, reading) if size else None
    series = _named_series(columns, reading)
    usable = np.ones(size, bool) if times is None else np.array(times.notna())
    if series is not None:
        columns[series] = labels = to_categories(columns[series])
        if unnamed := np.count_nonzero(usable & labels.isna()):
            reading.note(f"Left out {counted(unnamed, 'row')} with no {series!r}.")
            usable &= ~labels.isna()
    if not usable.any():
        raise InputError("The table has no readings.")
    if not usable.all():
        columns = {name: select(columns.pop(name), usable) for name in list(columns)}
        times, index = None if times is None else times[usable], None

    values = to_values(columns, reading)
    if not values.keys() - {series}:
        raise InputError("The table has no readings besides its times.")
    if times is None:
        times = _row_numbers(index, values, series, reading)
    ticks = Grid("second").ticks(times)
    blank_non_readings(values, ticks, reading)
    reading.settled["one_series"] = series is None and (
        reading.given.get("series") == "none" or reading.earlier("one_series", False)
    )
    if series is None and not reading.settled["one_series"]:
        series = find_series(values, ticks, reading)
    codes = None if series is None else pd.Categorical(values[series]).codes
    if (order := _sorting(ticks, codes)) is not None:
        if codes is None:
            reading.note("Sorted the rows by time.")
        times, ticks = times[order], ticks[order]
        codes = None if codes is None else codes[order]
        for name, column in values.items():
            values[name] = column[order]

    grid, resampling = choose_grid(times, codes, reading)
    placement = place(times, codes, grid, resampling, len(values), reading)
    unfinished = {}
    if resampling and placement.rows is not None:
        unfinished = {
            name: unfinished_periods(column, ticks, placement.rows, placement.spans)
            for name, column in values.items()
            if isinstance(column, np.ndarray)
        }
    unchanged = placement.rows is None and all(values[name] is before.get(name) for name in values)
    if source is not None and unchanged and list(values) == source.columns.tolist():
        frame = source.copy(deep=False)  # a table that was read before is not copied again
        frame.index = placement.index
    else:
        frame = _assemble(values, placement, series)
    starts = [span.start for span in placement.spans]
    names = [None] if series is None else frame[series].iloc[starts].tolist()
    reading.settled.update(series=series, grid=dict(vars(grid)))
    reading.settled["unfinished"] = reading.carried.get("unfinished", {}) | {
        name: [[names[bisect(starts, row) - 1], str(frame.index[row])] for row in rows]
        for name, rows in unfinished.items()
        if rows
    }
    settings = reading.finish(frame)
    spans = dict(zip(names, placement.spans, strict=True))
    return Table(frame, grid, series, spans, tuple(reading.notes), settings)


def _named_series(columns: Columns, reading: Reading) -> str | None:
    name = reading.option("series")
    if name is None or name in columns:
        return name
    if name == "none" or reading.model.get("series_optional"):
        return None
    if name in (reading.given.get("series"), reading.model.get("series")):
        raise no_such_column(name, "to name the series", columns)
    return None  # the user has since taken one series out of a long table


def _row_numbers(
    index: pd.Index | None, values: Values, series: str | None, reading: Reading
) -> pd.Index:
    """A frame's own numbers if they rise, so that dropped rows stay gaps; or else 0, 1, 2."""
    size = len(next(iter(values.values())))
    if not reading.carried:
        reading.note("There is no time column, so each row is a step.")
    codes = np.zeros(size, np.int8) if series is None else pd.Categorical(values[series]).codes
    if index is not None and index.dtype.kind in "iuf" and (series is None or reading.carried):
        numbers = index.to_numpy(float, na_value=np.nan)
        rising = ((np.diff(numbers) > 0) | (np.diff(codes) > 0)).all()
        if rising and (np.abs(numbers) < 2**53).all():
            return pd.Index(numbers, float if index.dtype.kind == "f" else int, name=index.name)
    if series is None:
        return pd.RangeIndex(size, name="row")
    return pd.Index(pd.Series(codes).groupby(codes).cumcount(), name="row")


def _sorting(ticks: np.ndarray, codes: np.ndarray | None) -> np.ndarray | None:
    """The order by series and time, or None if the rows are in it."""
    forward = ticks[1:] >= ticks[:-1]
    if codes is None:
        return None if forward.all() else np.argsort(ticks, kind="stable")
    in_order = np.where(codes[1:] == codes[:-1], forward, codes[1:] > codes[:-1]).all()
    return None if in_order else np.lexsort((ticks, codes))


def _assemble(values: Values, placement: Placement, series: str | None) -> pd.DataFrame:
    """The frame, with its numbers in one block."""
    names = list(values)
    numeric = [name for name in names if isinstance(values[name], np.ndarray)]
    size = len(placement.index)

    def placed(name: str) -> Any:
        column = values.pop(name)
        return column if placement.rows is None else spread(column, placement.rows, size)

    block = np.empty((len(numeric), size))
    for row, name in zip(block, numeric, strict=True):
        row[:] = placed(name)
    frame = pd.DataFrame(block.T, placement.index, numeric, copy=False)
    for name in list(values):
        column = placed(name)
        if name == series:  # the rows added in gaps belong to the series too
            firsts = column[[span.start for span in placement.spans]]
            column = firsts.repeat([span.stop - span.start for span in placement.spans])
        frame.insert(names.index(name), name, column)
    return frame
