"""Rows to their places on the grid."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.tables.cells import codes_of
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
    if rows := list(draft.own_rows.values()):  # tags read a second apart have a step of a minute
        tags, every = np.repeat(np.arange(len(rows)), [*map(len, rows)]), np.concatenate(rows)
        times, series = times[every], tags + (0 if series is None else len(rows) * series[every])
    dated, resampling = isinstance(times, pd.DatetimeIndex), _resamples(draft, spec)
    if spec.purpose == "samples" or (not resampling and _follows(spec.grid, times, series, sparse)):
        return spec
    grid = infer_grid(times, series, sparse)
    if resampling:
        grid = _resampling_grid(spec, times, series, None if sparse else grid)
    elif "like" in draft.given:
        has = "no times" if not dated else f"a step of {grid}" if grid else "one row"
        raise InputError(f"The table has {has} but the model was fitted on a step of {spec.grid}.")
    elif grid is None and dated:
        raise InputError(f"Two times are needed to find the step; there is only {times[0]}.")
    used = {n: c for n, c in draft.columns.items() if spec.uses(n) and isinstance(c, np.ndarray)}
    counts = [n for n, c in used.items() if not any(c[:99] % 1 > 0) and _counts(c, len(used) == 1)]
    if counts and grid and dated and not (spec.grid or spec.absent):
        _question_absent(counts[0], times, series, grid if resampling else None)
    return replace(spec, grid=grid or Grid(), resample=spec.resample if resampling else None)


def _resamples(draft: Draft, spec: Spec) -> bool:
    """A frame that was resampled before may have been reshaped since."""
    return bool(spec.resample and {"resample", "like"} & draft.given.keys())


def _counts(column: np.ndarray, is_alone: bool) -> bool:
    """Whether whole numbers rise and fall near a zero that they lack, or are a table of ones."""
    low, high, falls = np.fmin.reduce(column), np.fmax.reduce(column), np.diff(column) < 0
    varies = falls.sum() > (column > low).sum() / 10
    return bool(1 <= low <= max(1, high / 3) and (varies or (is_alone and high == 1)))


def _question_absent(name: str, times: pd.Index, series: Any, grid: Grid | None) -> None:
    """A table of sales or faults has no row where there were none."""
    grid = grid or infer_grid(times, series, sparse=True) or Grid()
    gaps = steps_between(grid.ticks(times) // grid.stride, series) - 1
    # Nights and weekends leave gaps of a few lengths; chance leaves many.
    if 0 in gaps and np.count_nonzero(gaps) >= 10 and gaps.mean() > 0.3 and len({*gaps}) > 3:
        raise InputError(
            f"{name!r} holds counts but no 0, and {gaps.sum():,} steps of {grid} have no row. "
            "Pass `absent='zero'` if there were none then, or else `absent='missing'`."
        )


def _follows(grid: Grid | None, times: pd.Index, series: Any, sparse: bool) -> bool:
    if grid is None or isinstance(times, pd.DatetimeIndex) == (grid.unit == "row"):
        return False
    steps = steps_between(grid.ticks(times), series) / grid.stride
    coarse = grid.unit in ("weekday", "month")  # their ticks hide anything finer
    if coarse and len(steps_between(ticks_of(times), series)) > 1.1 * len(steps):
        return False
    if not len(steps) or (steps % 1 == 0 if sparse else steps == 1).all():
        return True
    usual, share = commonest(steps.round(2))
    if share < 0.5:  # scattered times
        return bool(0.25 < np.median(steps) < 4)
    one_gap = len(steps) == 1 and usual % 1 == 0
    return bool(abs(usual - 1) < 0.1 or one_gap or (usual > 1 and (steps == 1).mean() > 0.1))


def _resampling_grid(spec: Spec, times: pd.Index, series: Any, own: Grid | None) -> Grid:
    if not isinstance(times, pd.DatetimeIndex):
        raise InputError("`resample` needs dates or times; name their column with `time`.")
    grid, earlier = Grid.parse(str(spec.resample)), spec.grid or Grid()
    if own and (own.step_seconds or 0) > 1.5 * (grid.step_seconds or 0) and len(times) > 2:
        raise InputError(f"Cannot resample to {grid}: the table's own step, {own}, is longer.")
    if grid != Grid("day"):
        return grid
    days = grid.times(grid.ticks(times) // DAY * DAY, times[0])
    if earlier.step_seconds == 86400 and _follows(earlier, days, series, spec.absent == "zero"):
        return earlier
    return found if (found := infer_grid(days, series)) and found.unit == "weekday" else grid


def apply(draft: Draft, spec: Spec) -> None:
    times, keys, size = draft.times, spec.series or (), len(draft.times)
    changes = [0] if draft.series is None else np.diff(draft.series, prepend=-1).nonzero()[0]
    starts = [*map(int, changes)]
    labels = zip(*(draft.columns[key][starts] for key in keys), strict=True)
    names: list[Any] = ["/".join(label) for label in labels] or [None]
    draft.spans = dict(zip(names, map(slice, starts, [*starts[1:], size]), strict=True))
    if len(draft.spans) < len(names):
        raise InputError("Two series have one name once their keys are joined by '/'; rename one.")
    if (rows := _place(draft, spec)) is None and not draft.own_rows:
        return
    rows = np.arange(size) if rows is None else rows
    for name, column in draft.columns.items():
        own = draft.rows_of(name)
        if name in keys:  # the rows added in gaps belong to the series too
            lengths = [span.stop - span.start for span in draft.spans.values()]
            draft.columns[name] = column[starts].repeat(lengths)
            continue
        draft.columns[name] = _spread(column, rows[own], len(draft.times), spec)
        if isinstance(column, np.ndarray) and (_resamples(draft, spec) or spec.aggregate == "sum"):
            known = ~np.isnan(column)
            _check_periods(name, times[own][known], rows[own][known], draft, spec)


def _place(draft: Draft, spec: Spec) -> np.ndarray | None:
    """Make the grid's times and spans, and give each row's place; None if they are in place."""
    times, grid, resampling = draft.times, spec.grid or Grid(), _resamples(draft, spec)
    ticks, zeros, parts = grid.ticks(times), spec.absent == "zero", [*draft.spans.values()]
    on_step, last = np.diff(ticks) == grid.stride, ticks.max()  # zeros reach up to the last time
    on_step[[part.start - 1 for part in parts[1:]]] = True
    if spec.purpose == "samples" or (on_step.all() and not (resampling or (zeros and parts[1:]))):
        return None
    for each in [np.argsort(ticks, kind="stable")] if zeros else parts:
        _check_spread(ticks[each], times[each], grid)

    rows, all_ticks, all_gaps = np.empty(len(times), np.int64), [], []
    size = moved = holidays = 0
    for name, part in draft.spans.items():
        phase = _bin_phase(grid, times[0]) if resampling else _phase(ticks[part], grid)
        own = np.append(ticks[part], last - (last - phase) % grid.stride) if zeros else ticks[part]
        slots, late = np.divmod(own - phase, grid.stride)
        if not resampling:
            slots += late > _LATE * grid.stride
            moved += int((np.minimum(late, grid.stride - late) > grid.stride * 1e-6).sum())
        slots = np.maximum.accumulate(slots.astype(np.int64))  # local clocks step back once a year
        absent = np.maximum(np.diff(slots) - 1, 0)
        closed = absent * ((absent <= LONGEST_HOLIDAY) & (grid.unit == "weekday" and not zeros))
        offsets = slots - slots[0] - np.concatenate([[0], np.cumsum(closed)])
        check_size(size + (length := int(offsets[-1]) + 1), len(draft.columns))
        # Each row of the grid counts on from the last reading at or before it.
        shifts = np.repeat(slots - offsets, np.diff(offsets, append=length))
        all_ticks.append((np.arange(length) + shifts) * grid.stride + phase)
        all_gaps.append(absent[absent > closed])
        rows[part] = offsets[: part.stop - part.start] + size
        draft.spans[name] = slice(size, size + length)
        size, holidays = size + length, holidays + closed.sum()

    example = times[0].normalize() if resampling else times[0]
    draft.times = grid.times(np.concatenate(all_ticks), example).rename(times.name)
    in_place = size == len(times) and (np.diff(rows) == 1).all()
    if not (in_place and draft.carried):
        _report(draft, spec, rows, np.concatenate(all_gaps), moved, holidays)
    return None if in_place else rows


def _bin_phase(grid: Grid, first: pd.Timestamp) -> float:
    """Bins start on the local hour, at midnight, on Monday or in January."""
    if grid.unit == "second" and (offset := first.utcoffset()):
        return -round(offset.total_seconds() * SECOND) % grid.stride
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


def _check_spread(ticks: np.ndarray, times: pd.Index, grid: Grid) -> None:
    if (length := int((ticks[-1] - ticks[0]) / grid.stride) + 1) <= max(100, len(ticks)):
        return
    at = int(np.diff(ticks).argmax())
    gap, beyond = int((ticks[at + 1] - ticks[at]) // grid.stride), min(at + 1, len(ticks) - at - 1)
    is_stray = gap > max(100, 2 * (length - gap)) and beyond <= max(1, len(ticks) // 100)
    if is_stray or length > max(100_000, 50 * len(ticks)):
        raise InputError(
            f"{len(ticks):,} rows would be spread over {length:,} steps of {grid}; the longest gap "
            f"is from {times[at]} to {times[at + 1]}. Correct stray dates, or see `resample`."
        )


def _report(draft: Draft, spec: Spec, rows: Any, gaps: Any, moved: int, holidays: int) -> None:
    how, owns = spec.aggregate or "mean", [*draft.own_rows.values()] or [np.arange(len(rows))]
    if _resamples(draft, spec):
        draft.note(f"Resampled {counted(len(rows), 'row')} to the {how} of each {spec.grid}.")
    elif repeats := sum(np.count_nonzero(np.diff(rows[own]) == 0) for own in owns):
        draft.note(f"{_COMBINED[how]} {counted(repeats, 'row')} with another at the same step.")
    if moved:
        where = "to the next step, or back if at most a quarter of a step late"
        draft.note(f"Moved {counted(moved, 'uneven time')} {where}.")
    if holidays:
        draft.note(f"Took {counted(holidays, 'absent working day')} as holidays, not gaps.")
    if spec.absent == "zero" and (added := len(draft.times) - len(np.unique(rows))):
        draft.note(f"Added {counted(added, 'row')} of zeros at times that had none.")
    elif len(gaps):
        where = f"{counted(len(gaps), 'gap')}, the longest of {counted(gaps.max(), 'step')}"
        hint = "; a longer step with `resample` may suit" * int(gaps.sum() > len(rows))
        draft.note(f"Added {counted(gaps.sum(), 'empty row')} in {where}{hint}.")


def _check_periods(name: str, times: pd.Index, rows: np.ndarray, draft: Draft, spec: Spec) -> None:
    """Blank a column's sums that lack readings, and mark a last period that is not over."""
    found, column, periods = None, draft.columns[name], ticks_of(draft.times)
    if zeros := spec.absent == "zero":  # then every series has a reading at each of these times
        firsts = np.unique(ticks_of(times), return_index=True)[1]
        found = _short_periods(times[firsts], periods[rows[firsts]], draft, spec)
    for series, span in draft.spans.items():
        own = slice(*rows.searchsorted([span.start, span.stop]))
        lacking, is_cut = found or _short_periods(times[own], periods[rows[own]], draft, spec)
        if len(lacking):
            column[span][np.isin(periods[span], lacking)] = np.nan
            draft.note("Sums that lack readings are missing; if absent rows are 0, see `absent`.")
        if is_cut and _resamples(draft, spec):
            last = draft.times[span.stop - 1 if zeros else rows[own][-1]]
            draft.unfinished.setdefault(name, []).append([series, str(last)])
            draft.note("The last period has fewer readings than the others.")


def _short_periods(times: pd.Index, periods: Any, draft: Draft, spec: Spec) -> tuple[Any, bool]:
    """The periods whose sums lack readings, and whether the last is cut short."""
    ticks = ticks_of(times)
    edges = np.flatnonzero(np.diff(codes_of(periods), prepend=-1, append=-1))
    covered = ticks[edges[1:] - 1] - ticks[edges[:-1]]
    is_cut = len(covered) > 1 and covered[-1] < _FINISHED * np.median(covered[:-1])
    is_sum = spec.aggregate == "sum" and len(times) > 1
    lacking = _lacks_readings(times, draft, spec) if is_sum else np.zeros(len(times), bool)
    return periods[lacking], is_cut or any(lacking[-1:])


def _lacks_readings(times: pd.Index, draft: Draft, spec: Spec) -> np.ndarray:
    """Which of a series' readings lack one that was due at their time, or next in their period."""
    _, firsts, counts = np.unique(ticks_of(times), return_index=True, return_counts=True)
    own = infer_grid(times := times[firsts], None) or Grid()
    steps, (usual, share) = np.diff(ticks := own.ticks(times)) / own.stride, commonest(counts)
    if share < 0.8 or np.sum(np.abs(steps - 1) < _LATE) <= len(steps) / 2:
        return np.zeros(counts.sum(), bool)  # a log of events, in which none is due
    lacking, holes = counts < usual, steps > 1.5 + LONGEST_HOLIDAY * (own.unit == "weekday")
    for side, end in ((-1, 0), (1, len(steps))) if _resamples(draft, spec) else ():
        grid, stops = Grid.parse(str(spec.resample)), np.insert(holes, end, True)
        pair = times[stops], own.times(ticks[stops] + side * own.stride, times[0])
        here, beside = ((grid.ticks(t) - _bin_phase(grid, times[0])) // grid.stride for t in pair)
        stops[stops] = here == beside
        for cycle in (DAY, 7 * DAY) if stops.sum() > 2 else ():  # closing times recur
            clock = codes_of(np.round(Grid("day").ticks(times) % cycle / own.stride))
            stops &= (np.bincount(clock, stops) <= np.bincount(clock) / 2 + 1)[clock]
        lacking |= stops & ~np.insert(holes & (spec.absent == "zero"), end, False)
    return lacking.repeat(counts)


def _spread(column: Any, rows: np.ndarray, size: int, spec: Spec) -> Any:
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
        placed[rows[~known & (spec.aggregate == "sum")]] = np.nan  # an empty cell is no 0
    return placed
