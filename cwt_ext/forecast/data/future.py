"""A table cut at the last row seen and carried on over the horizon."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import take

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.schema import Schema, missing_share, require_columns
from cwt_ext.tables import Table, local_time

_LOOKED_BACK = 1_024  # rows in which the input check seeks a sensor's last real reading


@dataclass(frozen=True)
class Extended:
    table: Table  # the rows that the forecasts need
    origins: np.ndarray  # of each series, in those rows
    stale: np.ndarray  # for each, whether the table goes on long after it
    remarks: list[str]


def extend(table: Table, future: Table | None, schema: Schema, origin_time: str | None) -> Extended:
    known = [column.name for column in schema.known]
    names = [column.name for column in schema.inputs]
    require_columns(table, names, "an input of the model")
    if future is not None:
        require_columns(future, known, "known ahead")

    last_seen, stale, remarks = _origins(table, schema, origin_time)
    wanted = {
        name: range(_first_needed(table, schema, name, origin), origin + 1 + schema.horizon)
        for name, origin in last_seen.items()
    }
    index, columns, spans = _rows(table, names, wanted, {n: s.stop for n, s in table.spans.items()})
    horizons = {name: slice(span.stop - schema.horizon, span.stop) for name, span in spans.items()}
    if future is not None:
        sources = _rows_in(future, index, horizons)
        for name in known:
            later: Any = take(future.columns[name], sources, allow_fill=True)
            columns[name] = np.where(pd.isna(later), columns[name], later)
    if known:
        _require_known({name: columns[name] for name in known}, index, horizons)
    origins = np.array([horizon.start - 1 for horizon in horizons.values()])
    return Extended(
        replace(table, frame=pd.DataFrame(columns, index), spans=spans), origins, stale, remarks
    )


def padded(table: Table, horizon: int, rows: np.ndarray | None = None) -> Table:
    """Each series' leading `rows`, or all, and then empty ones, so that any may be an origin."""
    stops = {
        name: span.stop if rows is None else span.start + int(rows[span].sum())
        for name, span in table.spans.items()
    }
    wanted = {
        name: range(span.start, stops[name] + horizon)
        for name, span in table.spans.items()
        if stops[name] > span.start
    }
    index, columns, spans = _rows(table, list(table.columns), wanted, stops)
    return replace(table, frame=pd.DataFrame(columns, index), spans=spans)


def _rows(
    table: Table, names: list[str], wanted: dict[str | None, range], stops: dict[str | None, int]
) -> tuple[pd.Index, dict[str, Any], dict[str | None, slice]]:
    """The times, columns and spans of the `wanted` rows. From a series' stop on they are empty."""
    index, after = table.frame.index, cache(table.grid.after)
    rows, times, spans, size = [], [], {}, 0
    for name, own in wanted.items():
        stop, numbers = min(own.stop, stops[name]), np.arange(own.start, own.stop)
        rows.append(np.where(numbers < stop, numbers, -1))
        times.append(index[own.start : stop])
        if lacking := own.stop - stop:
            times.append(after(index[stop - 1], lacking))
        spans[name] = slice(size, size + len(own))
        size += len(own)
    sources = np.concatenate(rows)
    columns = {name: take(table.columns[name], sources, allow_fill=True) for name in names}
    return times[0].append(times[1:]), columns, spans


def _origins(
    table: Table, schema: Schema, origin_time: str | None
) -> tuple[dict[str | None, int], np.ndarray, list[str]]:
    """Each series' last row seen. One that cannot be forecast does not hold up the others."""
    possible = np.ones(len(table.frame), bool)
    if origin_time is not None and (local := local_time(table.frame.index)) is not None:
        possible = np.isin(np.arange(len(local)), local.indexer_at_time(origin_time))
    if schema.known:  # rows at the end that hold only these are the future, not a gap
        measured = missing_share(table, [c.name for c in schema.targets + schema.past]) < 1
    targets = [column.name for column in schema.targets]

    origins, problems, unfinished, ends = {}, [], [], []
    for name, span in table.spans.items():
        stop = span.start + _reach(measured[span]) if schema.known else span.stop
        if any(table.is_unfinished(target, name, stop - 1) for target in targets):
            stop -= 1
            unfinished.append(stop)
        seen = _reach(possible[span.start : stop])
        rows = slice(span.start, span.start + seen)
        if seen < schema.window:
            until = f" up to its last {origin_time}" if origin_time else ""
            problems.append(
                f"the model reads the last {schema.window} rows, but {_where(name)} has "
                f"{seen}{until}"
            )
        elif unread := [t for t in targets if pd.isna(table.columns[t][rows]).all()]:
            problems.append(f"{_where(name)} has no reading of the target {unread[0]!r}")
        else:
            origins[name] = rows.stop - 1
            ends.append(stop - 1)
    if not origins:
        raise InputError(problems[0])
    remarks = []
    if problems:
        remarks.append(f"no forecast for {len(problems):,} of the series: {problems[0]}")
    if unfinished and origin_time is None:
        remarks.append(
            f"the period {table.frame.index[unfinished[0]]} is not over, so the forecast starts "
            "from the one before"
        )
    return origins, _is_stale(table, [*origins.values()], ends, origin_time), remarks


def _is_stale(
    table: Table, origins: list[int], ends: list[int], origin_time: str | None
) -> np.ndarray:
    """Whether a series stopped before the others did, or the next origin is the nearer one."""
    times = table.frame.index
    if not isinstance(times, pd.DatetimeIndex) or (len(ends) == 1 and origin_time is None):
        return np.zeros(len(origins), bool)
    allowed = pd.Timedelta(hours=12 if origin_time else 0)
    return np.asarray(times[ends].max() - times[origins] > allowed)


def _reach(marked: np.ndarray) -> int:
    """How many rows there are up to the last marked one."""
    return len(marked) - int(marked[::-1].argmax()) if marked.any() else 0


def _first_needed(table: Table, schema: Schema, series: str | None, origin: int) -> int:
    """From this row on, the forecast is the same as from the whole history."""
    start = table.spans[series].start
    cut = origin - max(2 * schema.window, schema.season) - schema.max_gap - _LOOKED_BACK
    if cut <= start or series not in schema.series:  # a new series is scaled by its first rows
        return start
    first = cut
    for column in schema.inputs:
        cells = table.columns[column.name]
        if pd.isna(cells[cut]) and (rows := _reach(pd.notna(cells[start:cut]))):
            first = min(first, start + rows - 1)
    return first


def _rows_in(future: Table, index: pd.Index, horizons: dict[str | None, slice]) -> np.ndarray:
    """For each time of `index` in a horizon, its row in `future`; -1 for the rest."""
    later, rows = future.frame.index, np.full(len(index), -1)
    if (getattr(later, "tz", None) is None) != (getattr(index, "tz", None) is None):
        raise InputError(
            "only one of the table and the future values has offsets from UTC; "
            "name the local zone with `timezone`"
        )
    for name, horizon in horizons.items():
        if span := future.spans.get(name, future.spans.get(None)):
            if isinstance(index, pd.DatetimeIndex):
                found = later[span].get_indexer(index[horizon])
            else:  # without times, its first row is the next step
                found = np.arange(horizon.stop - horizon.start)
            rows[horizon] = np.where(
                (found >= 0) & (found < span.stop - span.start), span.start + found, -1
            )
    return rows


def _require_known(
    known: dict[str, Any], index: pd.Index, horizons: dict[str | None, slice]
) -> None:
    absent = np.stack([pd.isna(cells) for cells in known.values()], axis=1)
    for name, horizon in horizons.items():
        rows, columns = np.nonzero(absent[horizon])
        if len(rows):
            times = index[horizon]
            raise InputError(
                f"{list(known)[columns[0]]!r} is known ahead, but {_where(name)} has no value of "
                f"it for {times[rows[0]]}; add rows up to {times[-1]} that leave the other "
                "columns empty, or pass `future`"
            )


def _where(series: str | None) -> str:
    return "the table" if series is None else f"series {series!r}"
