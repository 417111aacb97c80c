"""Rows to their places on the grid."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.tables.grid import DAY, SECOND, Grid, commonest, infer_grid, steps_between
from cwt_ext.tables.settings import Reading

MOST_CELLS = 250_000_000
LONGEST_HOLIDAY = 7  # working days
_LATE = 0.25  # of a step: a reading this late is still on time
_FINISHED = 0.8  # of the usual readings in a period
_MONDAY = 4 * DAY  # after 1970-01-01


@dataclass(frozen=True)
class Placement:
    """`rows` gives each input row's place in `index`; None if they are in place already."""

    index: pd.Index
    rows: np.ndarray | None
    spans: list[slice]


def choose_grid(times: pd.Index, series: np.ndarray | None, reading: Reading) -> tuple[Grid, bool]:
    """The grid for sorted times, and whether they are to be averaged onto it."""
    step = reading.given.get("resample") or reading.model.get("resample")
    earlier = Grid(**reading.earlier("grid")) if reading.earlier("grid") else None
    if step is not None:
        return _resampling_grid(step, times, series, earlier), True
    if earlier is not None and _follows(earlier, times, series):
        return earlier, False
    found = infer_grid(times, series)
    if "grid" in reading.model:
        theirs = f"a step of {found}" if found else "one row"
        raise InputError(
            f"The table has {theirs if isinstance(times, pd.DatetimeIndex) else 'no times'} "
            f"but the model was fitted on a step of {earlier}."
        )
    if found is None and isinstance(times, pd.DatetimeIndex):
        raise InputError(
            f"Two different times are needed to find the step; there is only {times[0]}."
        )
    reading.settled["resample"] = None
    return found or Grid(), False


def _follows(grid: Grid, times: pd.Index, series: np.ndarray | None) -> bool:
    if isinstance(times, pd.DatetimeIndex) == (grid.unit == "row"):
        return False
    steps = steps_between(grid.ticks(times), series) / grid.stride
    if grid.unit in ("weekday", "month"):  # ticks hide anything finer
        merged = len(steps_between(Grid("second").ticks(times), series)) - len(steps)
        if merged > len(steps) / 10:
            return False
    if not len(steps) or (steps == 1).all():
        return True
    usual, share = commonest(steps.round(2))
    if share < 0.5:  # scattered times
        return bool(0.25 < np.median(steps) < 4)
    one_gap = len(steps) == 1 and usual % 1 == 0
    return bool(abs(usual - 1) < 0.1 or one_gap or (usual > 1 and (steps == 1).mean() > 0.1))


def _resampling_grid(
    step: str, times: pd.Index, series: np.ndarray | None, earlier: Grid | None
) -> Grid:
    if not isinstance(times, pd.DatetimeIndex):
        raise InputError("--resample needs dates or times; name their column with --time.")
    grid, own = Grid.parse(step), infer_grid(times, series)
    if own and (own.step_seconds or 0) > 1.5 * (grid.step_seconds or 0) and len(times) > 2:
        raise InputError(f"Cannot resample to {grid}: the table's own step, {own}, is longer.")
    if grid != Grid("day"):
        return grid
    midnights = grid.times(grid.ticks(times) // DAY * DAY, times[0])
    if (
        earlier is not None
        and earlier.step_seconds == 86400
        and _follows(earlier, midnights, series)
    ):
        return earlier
    days = infer_grid(midnights, series)
    return days if days is not None and days.unit == "weekday" else grid


def place(
    times: pd.Index,
    series: np.ndarray | None,
    grid: Grid,
    resampling: bool,
    width: int,
    reading: Reading,
) -> Placement:
    """Place rows that are sorted by series and time. Each series spans its own times only."""
    ticks = grid.ticks(times)
    starts = [0] if series is None else [0, *(np.flatnonzero(np.diff(series)) + 1).tolist()]
    parts = [slice(*ends) for ends in zip(starts, [*starts[1:], len(times)], strict=True)]
    on_step = np.diff(ticks) == grid.stride
    on_step[[start - 1 for start in starts[1:]]] = True
    if on_step.all() and not resampling:
        return Placement(times, None, parts)

    example = times[0].normalize() if resampling else times[0]
    rows = np.empty(len(times), np.int64)
    all_ticks, spans, gaps = [], [], []
    size = moved = holidays = 0
    for part in parts:
        phase = _bin_phase(grid, times[0]) if resampling else _phase(ticks[part], grid)
        slots, late = np.divmod(ticks[part] - phase, grid.stride)
        slots = slots.astype(np.int64)
        if not resampling:
            slots += late > _LATE * grid.stride
            moved += int((np.minimum(late, grid.stride - late) > grid.stride * 1e-6).sum())
        slots = np.maximum.accumulate(slots)  # local clocks step back once a year
        absent = np.maximum(np.diff(slots) - 1, 0)
        closed = absent * ((absent <= LONGEST_HOLIDAY) & (grid.unit == "weekday"))
        offsets = slots - slots[0] - np.concatenate([[0], np.cumsum(closed)])
        length = int(offsets[-1]) + 1
        _check_size(absent - closed, length, (size + length) * width, times[part], grid)

        # Each row of the grid counts on from the last reading at or before it.
        shifts = np.repeat(slots - offsets, np.diff(offsets, append=length))
        all_ticks.append((np.arange(length) + shifts) * grid.stride + phase)
        rows[part] = offsets + size
        spans.append(slice(size, size + length))
        gaps.append(absent[absent > closed])
        size, holidays = size + length, holidays + closed.sum()

    in_place = size == len(times) and (np.diff(rows) == 1).all()
    if not (in_place and reading.carried):
        _report(rows, np.concatenate(gaps), moved, holidays, grid, resampling, reading)
    index = grid.times(np.concatenate(all_ticks), example).rename(times.name)
    return Placement(index, None if in_place else rows, spans)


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
    return round(turn * 60) * grid.stride // 60


def _check_size(absent: np.ndarray, length: int, cells: int, times: pd.Index, grid: Grid) -> None:
    if len(absent):
        widest = int(absent.argmax())
        before, after = widest + 1, len(times) - widest - 1
        dwarfs = absent[widest] > max(100, 2 * (length - absent[widest]))
        if dwarfs and min(before, after) <= max(1, len(times) // 100):
            stray, near = (widest, widest + 1) if before < after else (widest + 1, widest)
            raise InputError(
                f"The time {times[stray]} is {absent[widest] + 1:,} steps of {grid} from the rest, "
                f"whose nearest is {times[near]}. Correct or remove it."
            )
        if length > max(100_000, 50 * len(times)):
            raise InputError(
                f"{len(times):,} rows would be spread over {length:,} steps of {grid}; the longest "
                f"gap is from {times[widest]} to {times[widest + 1]}. Correct stray dates, or "
                "pass a longer step with --resample."
            )
    check_cells(cells)


def check_cells(cells: int) -> None:
    if cells > MOST_CELLS:
        raise InputError(
            f"The table would have {cells:,} cells or more; the limit is {MOST_CELLS:,}. "
            "Use fewer rows or columns."
        )


def _report(
    rows: np.ndarray,
    gaps: np.ndarray,
    moved: int,
    holidays: int,
    grid: Grid,
    resampling: bool,
    reading: Reading,
) -> None:
    repeats = np.count_nonzero(np.diff(rows) == 0)
    if resampling:
        reading.note(
            f"Resampled {counted(len(rows), 'row')} to steps of {grid}: each is the mean of the "
            "readings in its period."
        )
        last, usual = np.count_nonzero(rows == rows[-1]), len(rows) / (len(rows) - repeats)
        if last < _FINISHED * usual:
            reading.note(
                f"The last period has {counted(last, 'row')}, against {usual:.0f} usually."
            )
    elif repeats:
        reading.note(f"Averaged {counted(repeats, 'row')} with another at the same step.")
    if moved:
        reading.note(
            f"Moved {counted(moved, 'uneven time')} to the next step, or back if at most a quarter "
            "of a step late."
        )
    if holidays:
        reading.note(f"Took {counted(holidays, 'absent working day')} as holidays, not gaps.")
    if len(gaps):
        sparse = "; a longer step with --resample may suit" if gaps.sum() > len(rows) else ""
        reading.note(
            f"Added {counted(gaps.sum(), 'empty row')} in {counted(len(gaps), 'gap')}, "
            f"the longest of {counted(gaps.max(), 'step')}{sparse}."
        )


def unfinished_periods(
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


def spread(
    column: np.ndarray | pd.Categorical, rows: np.ndarray, size: int
) -> np.ndarray | pd.Categorical:
    """A column on the grid: the mean of the numbers at each step, or the last label."""
    if isinstance(column, pd.Categorical):
        codes = np.full(size, -1, column.codes.dtype)
        known = np.flatnonzero(column.codes >= 0)
        last = known[np.diff(rows[known], append=size) > 0]
        codes[rows[last]] = column.codes[last]
        return pd.Categorical.from_codes(codes, dtype=column.dtype)
    known = ~np.isnan(column)
    counts = np.bincount(rows[known], minlength=size)
    sums = np.bincount(rows[known], column[known], minlength=size)
    return np.divide(sums, counts, out=np.full(size, np.nan), where=counts > 0)
