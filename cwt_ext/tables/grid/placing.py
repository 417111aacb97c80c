"""Rows to their places on the grid."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.tables.draft import Draft, check_size
from cwt_ext.tables.spec import Spec
from cwt_ext.tables.steps import DAY, SECOND, Grid, commonest, infer_grid, steps_between, ticks_of

LONGEST_HOLIDAY = 7  # working days
_LATE = 0.25  # of a step: a reading this late is still on time
_FINISHED = 0.8  # of the usual readings in a period
_MONDAY = 4 * DAY  # after 1970-01-01
_COMBINED = {"mean": "Averaged", "sum": "Summed", "last": "Replaced"}


def infer(draft: Draft, spec: Spec) -> Spec:
    times, series, sparse = draft.times, draft.series, spec.absent == "zero"
    if draft.own_rows:  # tags that are read a second apart still have a step of a minute
        rows = list(draft.own_rows.values())
        tags = np.repeat(np.arange(len(rows)), [*map(len, rows)])
        times = times[every := np.concatenate(rows)]
        series = tags if series is None else tags + len(rows) * series[every]
    if spec.purpose == "samples":
        return spec
    if _resamples(draft, spec):
        grid = _resampling_grid(str(spec.resample), times, series, spec.grid, sparse)
    elif spec.grid and _follows(spec.grid, times, series, sparse):
        return spec
    else:
        found, dated = infer_grid(times, series, sparse), isinstance(times, pd.DatetimeIndex)
        if "like" in draft.given:
            theirs = "no times" if not dated else f"a step of {found}" if found else "one row"
            raise InputError(
                f"The table has {theirs} but the model was fitted on a step of {spec.grid}."
            )
        if found is None and dated:
            raise InputError(f"Two times are needed to find the step; there is only {times[0]}.")
        grid, spec = found or Grid(), replace(spec, resample=None)
    if spec.is_new and spec.absent is None and grid.unit != "row":
        _question_absent(draft, spec, times, series, grid)
    return replace(spec, grid=grid)


def _resamples(draft: Draft, spec: Spec) -> bool:
    """A frame that was resampled before may have been reshaped since."""
    return bool(spec.resample) and bool({"resample", "like"} & {*draft.given})


def _question_absent(draft: Draft, spec: Spec, times: pd.Index, series: Any, grid: Grid) -> None:
    """A table of sales or faults has no row where there were none, so its counts have no zero."""
    numbers = {name: c for name, c in draft.columns.items() if isinstance(c, np.ndarray)}
    for name, column in numbers.items():
        if (
            spec.uses(name)
            and (column[:99] % 1 == 0).all()
            and 1 <= column.min() <= column.max() / 3
        ):
            grid = grid if spec.resample else infer_grid(times, series, sparse=True) or grid
            gaps = steps_between(grid.ticks(times) // grid.stride, series) - 1
            # Nights and weekends leave gaps of a few lengths; chance leaves many.
            by_chance = (gaps == 0).any() and np.count_nonzero(gaps) >= 10 and len(set(gaps)) > 3
            if by_chance and gaps.mean() > 0.3 and (np.diff(column) < 0).mean() > 0.1:
                raise InputError(
                    f"{name!r} counts, but never 0, and {gaps.sum():,} steps of {grid} have no "
                    "row. Pass `absent='zero'` if there were none then, or `absent='missing'`."
                )


def _follows(grid: Grid, times: pd.Index, series: np.ndarray | None, sparse: bool) -> bool:
    if isinstance(times, pd.DatetimeIndex) == (grid.unit == "row"):
        return False
    steps = steps_between(grid.ticks(times), series) / grid.stride
    if grid.unit in ("weekday", "month"):  # ticks hide anything finer
        merged = len(steps_between(ticks_of(times), series)) - len(steps)
        if merged > len(steps) / 10:
            return False
    if not len(steps) or (steps % 1 == 0 if sparse else steps == 1).all():
        return True
    usual, share = commonest(steps.round(2))
    if share < 0.5:  # scattered times
        return bool(0.25 < np.median(steps) < 4)
    one_gap = len(steps) == 1 and usual % 1 == 0
    return bool(abs(usual - 1) < 0.1 or one_gap or (usual > 1 and (steps == 1).mean() > 0.1))


def _resampling_grid(
    step: str, times: pd.Index, series: np.ndarray | None, earlier: Grid | None, sparse: bool
) -> Grid:
    if not isinstance(times, pd.DatetimeIndex):
        raise InputError("`resample` needs dates or times; name their column with `time`.")
    grid, own = Grid.parse(step), None if sparse else infer_grid(times, series)
    if own and (own.step_seconds or 0) > 1.5 * (grid.step_seconds or 0) and len(times) > 2:
        raise InputError(f"Cannot resample to {grid}: the table's own step, {own}, is longer.")
    if grid != Grid("day"):
        return grid
    midnights = grid.times(grid.ticks(times) // DAY * DAY, times[0])
    if earlier and earlier.step_seconds == 86400 and _follows(earlier, midnights, series, sparse):
        return earlier
    days = infer_grid(midnights, series)
    return days if days is not None and days.unit == "weekday" else grid


def apply(draft: Draft, spec: Spec) -> None:
    ticks, resampling = ticks_of(draft.times), _resamples(draft, spec)
    rows = _place(draft, spec, resampling)
    if rows is None and not draft.own_rows:
        return
    rows, size = np.arange(len(ticks)) if rows is None else rows, len(draft.times)
    firsts = rows.searchsorted([span.start for span in draft.spans])
    for name, column in draft.columns.items():
        own = draft.rows_of(name)
        if name in (spec.series or ()):  # the rows added in gaps belong to the series too
            draft.columns[name] = column[firsts].repeat([s.stop - s.start for s in draft.spans])
            continue
        if resampling and isinstance(column, np.ndarray):
            draft.unfinished[name] = _unfinished(column, ticks[own], rows[own], draft.spans)
        draft.columns[name] = _spread(column, rows[own], size, spec)


def _place(draft: Draft, spec: Spec, resampling: bool) -> np.ndarray | None:
    """Make the grid's times and spans, and give each row's place; None if they are in place."""
    times, series, grid = draft.times, draft.series, spec.grid or Grid()
    ticks, to_last = grid.ticks(times), spec.absent == "zero"
    starts = [0] if series is None else [0, *(np.flatnonzero(np.diff(series)) + 1).tolist()]
    parts = [slice(*ends) for ends in zip(starts, [*starts[1:], len(times)], strict=True)]
    on_step, last = np.diff(ticks) == grid.stride, ticks.max()
    on_step[[start - 1 for start in starts[1:]]] = True
    in_place = on_step.all() and not resampling and not (to_last and len(parts) > 1)
    if in_place or spec.purpose == "samples":
        draft.spans = parts
        return None
    for part in [np.argsort(ticks, kind="stable")] if to_last else parts:
        _check_spread(ticks[part], times, part, grid)

    rows = np.empty(len(times), np.int64)
    all_ticks, gaps = [], []
    size = moved = holidays = 0
    for part in parts:
        phase = _bin_phase(grid, times[0]) if resampling else _phase(ticks[part], grid)
        own = np.append(ticks[part], last) if to_last else ticks[part]
        slots, late = np.divmod(own - phase, grid.stride)
        slots = slots.astype(np.int64)
        if not resampling:
            slots += late > _LATE * grid.stride
            moved += int((np.minimum(late, grid.stride - late) > grid.stride * 1e-6).sum())
        slots = np.maximum.accumulate(slots)  # local clocks step back once a year
        absent = np.maximum(np.diff(slots) - 1, 0)
        closed = absent * ((absent <= LONGEST_HOLIDAY) & (grid.unit == "weekday" and not to_last))
        offsets = slots - slots[0] - np.concatenate([[0], np.cumsum(closed)])
        length = int(offsets[-1]) + 1
        check_size(size + length, len(draft.columns))

        # Each row of the grid counts on from the last reading at or before it.
        shifts = np.repeat(slots - offsets, np.diff(offsets, append=length))
        all_ticks.append((np.arange(length) + shifts) * grid.stride + phase)
        rows[part] = offsets[: part.stop - part.start] + size
        draft.spans.append(slice(size, size + length))
        gaps.append(absent[absent > closed])
        size, holidays = size + length, holidays + closed.sum()

    example = times[0].normalize() if resampling else times[0]
    draft.times = grid.times(np.concatenate(all_ticks), example).rename(times.name)
    in_place = size == len(times) and (np.diff(rows) == 1).all()
    if not (in_place and draft.carried):
        _report(draft, spec, rows, np.concatenate(gaps), moved, holidays)
    return None if in_place else rows


def _bin_phase(grid: Grid, first: pd.Timestamp) -> float:
    """Bins start on the local hour, at midnight, on Monday or in January."""
    if grid.unit == "second":
        offset = first.utcoffset()
        return -round(offset.total_seconds() * SECOND) % grid.stride if offset else 0
    return _MONDAY if grid.unit == "day" and grid.count % 7 == 0 else 0


def _phase(ticks: np.ndarray, grid: Grid) -> float:
    """Where in a step the readings usually fall."""
    if ticks.dtype.kind == "f" or isinstance(grid.stride, float):
        return ticks[0].item()
    phase, share = commonest(ticks % grid.stride)
    if share > 0.5 or grid.unit not in ("second", "day"):
        return phase
    centre = np.exp(2j * np.pi * (ticks % grid.stride / grid.stride)).mean()
    turn = np.angle(centre) / (2 * np.pi)
    if abs(centre) < 0.5 or abs(turn) < 0.1:
        return 0
    # No finer than the times are written: a log in whole seconds stays in them.
    written = next(unit for unit in (60 * SECOND, SECOND, 1000, 1) if not (ticks % unit).any())
    return round(round(turn * 60) * grid.stride / 60 / written) * written


def _check_spread(ticks: np.ndarray, times: pd.Index, part: Any, grid: Grid) -> None:
    """`ticks` are those of `times[part]`."""
    if (length := int((ticks[-1] - ticks[0]) / grid.stride) + 1) <= max(100, len(ticks)):
        return
    steps, times = np.diff(ticks) // grid.stride, times[part]
    widest = int(steps.argmax())
    gap, before, after = int(steps[widest]), widest + 1, len(times) - widest - 1
    if gap > max(100, 2 * (length - gap)) and min(before, after) <= max(1, len(times) // 100):
        stray, near = (widest, widest + 1) if before < after else (widest + 1, widest)
        raise InputError(
            f"The time {times[stray]} is {gap:,} steps of {grid} from the rest, whose nearest is "
            f"{times[near]}. Correct or remove it."
        )
    if length > max(100_000, 50 * len(times)):
        raise InputError(
            f"{len(times):,} rows would be spread over {length:,} steps of {grid}; the longest gap "
            f"is from {times[widest]} to {times[widest + 1]}. Correct stray dates, or `resample`."
        )


def _report(
    draft: Draft, spec: Spec, rows: np.ndarray, gaps: np.ndarray, moved: int, holidays: int
) -> None:
    how, shared = spec.aggregate or "mean", np.count_nonzero(np.diff(rows) == 0)
    repeats = sum(np.count_nonzero(np.diff(rows[own]) == 0) for own in draft.own_rows.values())
    if _resamples(draft, spec):
        each = f"each is the {how} of the readings in its period"
        draft.note(f"Resampled {counted(len(rows), 'row')} to steps of {spec.grid}: {each}.")
        last, usual = np.count_nonzero(rows == rows[-1]), len(rows) / (len(rows) - shared)
        if last < _FINISHED * usual:
            draft.note(f"The last period has {counted(last, 'row')}, against {usual:.0f} usually.")
    elif repeats := repeats if draft.own_rows else shared:
        draft.note(f"{_COMBINED[how]} {counted(repeats, 'row')} with another at the same step.")
    if moved:
        where = "to the next step, or back if at most a quarter of a step late"
        draft.note(f"Moved {counted(moved, 'uneven time')} {where}.")
    if holidays:
        draft.note(f"Took {counted(holidays, 'absent working day')} as holidays, not gaps.")
    if spec.absent == "zero":
        if added := len(draft.times) - len(rows) + shared:
            draft.note(f"Added {counted(added, 'row')} of zeros at times that had none.")
    elif len(gaps):
        sparse = "; a longer step with `resample` may suit" if gaps.sum() > len(rows) else ""
        draft.note(
            f"Added {counted(gaps.sum(), 'empty row')} in {counted(len(gaps), 'gap')}, "
            f"the longest of {counted(gaps.max(), 'step')}{sparse}."
        )


def _unfinished(
    column: np.ndarray, ticks: np.ndarray, rows: np.ndarray, spans: list[slice]
) -> list[int]:
    """The resampled rows that end a series' readings, if they cover much less time than usual."""
    observed = ~np.isnan(column)
    rows, ticks = rows[observed], ticks[observed]
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    covered = ticks[np.flatnonzero(np.diff(rows, append=-1))] - ticks[firsts]
    bounds = rows[firsts].searchsorted([(span.start, span.stop) for span in spans])
    return [
        int(rows[firsts[stop - 1]])
        for start, stop in bounds
        if stop - start > 1 and covered[stop - 1] < _FINISHED * np.median(covered[start : stop - 1])
    ]


def _spread(column: Any, rows: np.ndarray, size: int, spec: Spec) -> np.ndarray | pd.Categorical:
    """A column on the grid: the aggregate of the numbers at each step, or the last label."""
    known = pd.notna(column)
    held, values = rows[known], column[known]
    if isinstance(column, pd.Categorical) or spec.aggregate == "last":
        sources, last = np.full(size, -1), np.flatnonzero(np.diff(held, append=size))
        sources[held[last]] = last
        placed = pd.api.extensions.take(values, sources, allow_fill=True)
    else:
        counts, sums = np.bincount(held, minlength=size), np.bincount(held, values, size)
        shares = 1 if spec.aggregate == "sum" else counts
        placed = np.divide(sums, shares, out=np.full(size, np.nan), where=counts > 0)
    if spec.absent == "zero" and isinstance(placed, np.ndarray):
        placed[np.bincount(rows, minlength=size) == 0] = 0
    return placed
