"""Which rows a model has learnt from, so that a back-test never scores them."""

from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pandas as pd

from cwt_ext.forecast.data.dataset import Dataset

_RUN = 12
_MOST_MARKS = 1_000
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class TrainingCutoff:
    """With times, the last time seen. Without, row numbers say nothing, so rows are recognised
    by hashes of short runs of the first target."""

    until: str | None
    marks: dict[str, int]  # a run's hash: how many seen rows followed it
    test_rows: int | None  # where a split left rows unused, how many came before them

    @classmethod
    def of(cls, data: Dataset, seen: np.ndarray, test_rows: int | None = None) -> "TrainingCutoff":
        if isinstance(data.times, pd.DatetimeIndex):
            return cls(data.times[seen].max().isoformat(), {}, test_rows)
        marks: dict[str, int] = {}
        for span in data.table.spans.values():
            rows, hashes = _runs(data.actual[span, 0][seen[span]])
            hashes, first = np.unique(hashes, return_index=True)
            order = np.argsort(first)
            rows, hashes = rows[first[order]], hashes[order]
            stride = max(1, len(rows) * len(data.table.spans) // _MOST_MARKS)
            last = int(seen[span].sum()) - 1
            for row, mark in zip(rows[::-stride], hashes[::-stride], strict=True):
                marks[str(mark)] = max(last - int(row), marks.get(str(mark), 0))
        return cls(None, marks, test_rows)

    def joined(self, later: "TrainingCutoff") -> "TrainingCutoff":
        times = [time for time in (self.until, later.until) if time is not None]
        until = max(times, key=lambda t: _in_zone(t, pd.Timestamp(times[-1]).tz), default=None)
        return TrainingCutoff(until, self.marks | later.marks, None)

    def unseen(self, data: Dataset) -> np.ndarray:
        """For each row, whether it may be scored."""
        if self.until is not None:
            times = data.times.unique().sort_values()
            later = times > _in_zone(self.until, getattr(times, "tz", None))
            return data.times.isin(times[later][: self.test_rows])
        unseen = np.zeros(len(data.times), bool)
        for span in data.table.spans.values():
            unseen[span][self._rows_seen(data.actual[span, 0]) :][: self.test_rows] = True
        return unseen

    def _rows_seen(self, values: np.ndarray) -> int:
        rows, hashes = _runs(values)
        found = np.isin(hashes, np.array(list(map(int, self.marks)), np.uint64))
        following = np.array([self.marks[str(mark)] for mark in hashes[found]], int)
        if not len(following):
            return 0
        # A series that repeats itself also matches further on, so only first matches count.
        _, first = np.unique(hashes[found], return_index=True)
        return int((rows[found] + following)[first].max()) + 1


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
