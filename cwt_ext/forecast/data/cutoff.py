"""Which rows a model has learnt from, so that a back-test never scores them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property

import numpy as np
import pandas as pd

from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.hours import is_open
from cwt_ext.forecast.data.schema import missing_share

_RUN = 12
_EXCERPT = 32
_MOST_EXCERPTS = 16  # of a lone series
_MOST_MARKS = 1_000
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class TrainingCutoff:
    """With times, the last time seen. Without, row numbers say nothing, so rows are recognised
    by hashes of short runs of the first target, and when rounded by a few excerpts of it."""

    until: str | None
    marks: dict[str, int]  # a run's hash: how many seen rows followed it
    test_rows: int | None  # where a split left rows unused, how many came before them
    # Each is a series' name, some consecutive values, and how many seen rows followed them.
    excerpts: list[tuple[str | None, list[float], int]] = field(default_factory=list)
    ends: dict[str, str] = field(default_factory=dict)  # of the series updated beyond `until`

    @classmethod
    def of(cls, data: Dataset, seen: np.ndarray, test_rows: int | None = None) -> "TrainingCutoff":
        if isinstance(data.times, pd.DatetimeIndex):
            return cls(data.times[seen].max().isoformat(), {}, test_rows)
        marks: dict[str, int] = {}
        excerpts = []
        for name, span in data.table.spans.items():
            count = max(2, _MOST_EXCERPTS // len(data.table.spans))
            excerpts += [
                (name, *each) for each in _excerpts(data.actual[span, 0][seen[span]], count)
            ]
            rows, hashes = _runs(data.actual[span, 0][seen[span]])
            hashes, first = np.unique(hashes, return_index=True)
            order = np.argsort(first)
            rows, hashes = rows[first[order]], hashes[order]
            stride = max(1, len(rows) * len(data.table.spans) // _MOST_MARKS)
            last = int(seen[span].sum()) - 1
            for row, mark in zip(rows[::-stride], hashes[::-stride], strict=True):
                marks[str(mark)] = max(last - int(row), marks.get(str(mark), 0))
        return cls(None, marks, test_rows, excerpts)

    def advanced(self, data: Dataset, seen: np.ndarray) -> "TrainingCutoff":
        """With these rows seen too. Each series moves by its own rows alone."""
        if self.until is None:
            later = TrainingCutoff.of(data, seen)
            excerpts = self.excerpts + later.excerpts
            return TrainingCutoff(None, self.marks | later.marks, None, excerpts)
        moved = replace(self, test_rows=None)
        new, ends = seen & moved.unseen(data), dict(self.ends)
        rows, names = np.flatnonzero(new), list(data.table.spans)
        rows = rows[np.diff(data.series[rows], append=-1) != 0]  # the last of each series
        for number, time in zip(data.series[rows], data.times[rows], strict=True):
            if (name := names[number]) is None:
                return replace(moved, until=time.isoformat())
            ends[name] = time.isoformat()
        return replace(moved, ends=ends)

    def last_time(self, series: str | None) -> str | None:
        return self.until if series is None else self.ends.get(series, self.until)

    def unseen(self, data: Dataset) -> np.ndarray:
        """For each row, whether it may be scored."""
        if self.until is not None:
            zone = getattr(data.times, "tz", None)
            position, times = pd.factorize(data.times, sort=True)
            first = {
                end: np.count_nonzero(times <= _in_zone(end, zone))
                for end in {self.until, *self.ends.values()}
            }
            own = [first[self.last_time(name) or self.until] for name in data.table.spans]
            start = first[self.until]
            stop = len(times) if self.test_rows is None else start + self.test_rows
            return (position >= np.maximum(own, start)[data.series]) & (position < stop)
        unseen = np.zeros(len(data.times), bool)
        for name, span in data.table.spans.items():
            values = data.actual[span, 0]
            seen = max(self._rows_seen(values), self._rows_seen_rounded(name, values))
            unseen[span][seen:][: self.test_rows] = True
        return unseen

    @cached_property
    def _excerpts_by_series(self) -> dict[str | None, list[tuple[np.ndarray, int]]]:
        grouped: dict[str | None, list[tuple[np.ndarray, int]]] = {}
        for name, values, following in self.excerpts:
            grouped.setdefault(name, []).append((np.array(values), following))
        return grouped

    @cached_property
    def _sorted_marks(self) -> np.ndarray:
        return np.sort(np.array(list(map(int, self.marks)), np.uint64))

    def _rows_seen(self, values: np.ndarray) -> int:
        rows, hashes = _runs(values)
        marks = self._sorted_marks
        found = marks.searchsorted(hashes) < marks.searchsorted(hashes, "right")
        following = np.array([self.marks[str(mark)] for mark in hashes[found]], int)
        if not len(following):
            return 0
        # A series that repeats itself also matches further on, so only first matches count.
        _, first = np.unique(hashes[found], return_index=True)
        return int((rows[found] + following)[first].max()) + 1

    def _rows_seen_rounded(self, series: str | None, values: np.ndarray) -> int:
        rows = np.flatnonzero(~np.isnan(values))
        values, seen = values[rows], 0
        step = _resolution(values)
        for excerpt, following in self._excerpts_by_series.get(series, ()):
            if len(values) < len(excerpt):
                continue
            # Rounding as coarse as its own variation leaves nothing to recognise.
            tolerance = max(0.501 * max(step, _resolution(excerpt)), excerpt.std() / 100)
            tolerance = min(tolerance, np.ptp(excerpt) / 4)
            starts = np.arange(len(values) - len(excerpt) + 1)
            for offset, value in enumerate(excerpt):
                starts = starts[np.abs(values[starts + offset] - value) < tolerance]
            if len(starts):
                seen = max(seen, int(rows[starts[0] + len(excerpt) - 1]) + following + 1)
        return seen


def reached(data: Dataset) -> np.ndarray:
    """Each series' rows up to its last reading of a target that is surely in the past.

    A few rows beyond a long gap may have a mistyped date. They wait until a window of them exists.
    """
    schema = data.schema
    if not isinstance(data.times, pd.DatetimeIndex):
        return np.ones(len(data.times), bool)
    columns = schema.targets + schema.past
    measured = missing_share(data.table, [column.name for column in columns]) < 1
    clock = np.cumsum(np.any([is_open(data.table, column.closed) for column in columns], axis=0))
    result = np.zeros(len(clock), bool)
    for span in data.table.spans.values():
        rows = span.start + np.flatnonzero(measured[span])
        if len(gaps := np.diff(clock[rows])):
            gaps, after = gaps / max(1, np.median(gaps)), np.arange(len(gaps), 0, -1)
            few = after < np.minimum(gaps, min(max(2, schema.window), len(rows) / 2))
            rows = rows[
                np.append(True, ~np.logical_or.accumulate(few & (gaps > schema.max_gap + 1)))
            ]
        if len(rows := rows[~np.isnan(data.actual[rows]).all(axis=1)]):
            result[span.start : rows[-1] + 1] = True
    return result


def _excerpts(values: np.ndarray, count: int) -> Iterator[tuple[list[float], int]]:
    rows = np.flatnonzero(~np.isnan(values))
    if len(rows) >= _EXCERPT:
        for stop in np.unique(np.linspace(_EXCERPT, len(rows), count).astype(int)):
            own = rows[stop - _EXCERPT : stop]
            yield values[own].tolist(), len(values) - 1 - int(own[-1])


def _resolution(values: np.ndarray) -> float:
    """The power of ten to which all the values are rounded, or 0."""
    sample = values[:: len(values) // 1_000 + 1]
    steps = 10.0 ** np.arange(6, -10, -1)
    units = sample / steps[:, None]
    fits = (np.abs(units.round() - units) <= 1e-12 * np.abs(units)).all(axis=1)
    return float(steps[fits].max(initial=0))


def _in_zone(time: str, zone: tzinfo | None) -> pd.Timestamp:
    """Times with and without an offset are compared by the clock on the wall."""
    moment = pd.Timestamp(time)
    if moment.tz is not None and zone is not None:
        return moment
    return moment.tz_localize(zone, ambiguous=False, nonexistent="shift_forward")


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows at which the value changes, each with a hash of the last few values taken."""
    rows = np.flatnonzero(~np.isnan(values))
    bits = values[rows].astype(np.float32).view(np.uint32).astype(np.uint64)
    changed = np.diff(bits, prepend=np.uint64(2**32)) != 0
    rows, bits = rows[changed], bits[changed]
    run = min(_RUN, len(rows))
    count = len(rows) - run + 1 if run else 0
    hashes = np.zeros(count, np.uint64)
    for offset in range(run):
        hashes = (hashes + bits[offset : offset + count]) * _MULTIPLIER
    return rows[len(rows) - count :], hashes
