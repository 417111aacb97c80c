"""How a numeric column behaved in the rows that a model learnt from."""

from dataclasses import dataclass

import numpy as np

from cwt_ext.forecast.data.rows import rolling_span
from cwt_ext.forecast.data.trace import Trace

GLITCH = 50.0  # standard deviations
_PAIRS = 50_000  # of rows, which are plenty for a mean square
_RISES_OF_A_METER = 100
_ROWS_FOR_A_RECORD = 500


@dataclass(frozen=True)
class Profile:
    """Sizes are in scaled units, pooled over the series. A few lone spikes set no precedent."""

    low: float
    high: float
    jump: float  # the largest change from one reading to the next
    span: float  # the largest distance between two readings of a window
    drift: float  # the mean change
    spreads: list[float]  # how far it moves in up to 1, 2, 4, ... rows (root mean square)
    pause: int  # the usual number of rows from one reading to the next
    longest_run: int  # of equal readings, in a live sensor
    rests: list[float]  # the readings at which it often stays, such as 0
    longest_rest: int
    never_falls: bool

    @classmethod
    def measure(cls, trace: Trace, rows: np.ndarray, window: int) -> "Profile | None":
        """From the marked `rows`. None if they hold no reading."""
        read = rows & trace.present
        if not read.any():
            return None
        pauses = trace.missed[trace.before] + 1
        pause = max(1, _quantile(pauses[read & np.isfinite(pauses)], 0.99))
        longest_run, rests, longest_rest = _runs(trace, read)

        limit = np.where(np.isin(trace.readings, rests), longest_rest, longest_run)
        longest = np.zeros_like(trace.run)
        np.maximum.at(longest, trace.run_start[read], trace.run[read])
        live = rows & (trace.last_read >= trace.start) & (np.abs(trace.values) < GLITCH)
        alive = live & (longest <= limit)[trace.run_start]
        values = np.where(alive if alive.any() else live, trace.values, np.nan)
        smooth = _without_spikes(values, trace.before)

        def largest(raw: np.ndarray, despiked: np.ndarray) -> float:
            raw = raw[~np.isnan(raw)]
            few = min(4, len(raw) // 200)
            common = np.partition(raw, -1 - few)[-1 - few] if len(raw) else 0.0
            return float(np.fmax.reduce(despiked, initial=common))

        unbroken = np.where(pauses <= pause, 1, np.nan)
        changes = (values - values[trace.before]) * unbroken
        jump = largest(np.abs(changes), np.abs(smooth - smooth[trace.before]) * unbroken)
        changes = changes[~np.isnan(changes)]
        span = float(np.fmax.reduce(rolling_span(smooth, window, trace.start), initial=jump))
        # A short series breaks its records as a matter of course, above all if it grows.
        rows_per_series = read.sum() / len(np.unique(trace.start[read]))
        slack = float(np.clip(_ROWS_FOR_A_RECORD / rows_per_series, 1, 3))
        return cls(
            low=-largest(-values, -smooth),
            high=largest(values, smooth),
            jump=slack * jump,
            span=slack * span,
            drift=float(changes.mean()) if len(changes) else 0.0,
            spreads=_spreads(values, trace.start),
            pause=pause,
            longest_run=longest_run,
            rests=rests,
            longest_rest=longest_rest,
            never_falls=bool((changes > 0).sum() >= _RISES_OF_A_METER and changes.min() >= 0),
        )

    def excess(self, values: np.ndarray) -> np.ndarray:
        """How far each value lies outside the range, in widths of the range."""
        return np.maximum(self.low - values, values - self.high) / max(self.high - self.low, 1.0)

    def spread(self, ages: np.ndarray) -> np.ndarray:
        """How far the true value is likely to be from a reading this many rows old."""
        lags = np.append(0, 2 ** np.arange(len(self.spreads)))
        return np.sqrt(np.interp(ages, lags, np.square([0, *self.spreads])))

    def paths(self, rows: int, count: int) -> np.ndarray:
        """Ways of moving away from a value: (count, rows + 1).

        They are the principal components of such moves, dealt out in turn, so the squares of a
        linear model's responses to them add up to about its variance under real moves.
        """
        lags = np.arange(rows + 1)
        variance = self.spread(lags) ** 2
        covariance = (variance + variance[:, None] - variance[np.abs(lags - lags[:, None])]) / 2
        sizes, components = np.linalg.eigh(covariance)
        components *= np.sqrt(sizes.clip(0)) * np.where(components[1] < 0, -1, 1)
        components *= np.random.default_rng(0).choice([-1, 1], len(lags))
        return np.stack([components[:, turn::count].sum(axis=1) for turn in range(count)])


def _runs(trace: Trace, read: np.ndarray) -> tuple[int, list[float], int]:
    """Frozen sensors occur in training rows too, so the limit is a quantile of the runs."""
    rows = np.flatnonzero(read)
    ends = rows[np.diff(trace.run_start[rows], append=-1) != 0]
    lengths, values = trace.run[ends], trace.readings[ends]
    levels, level, runs = np.unique(values[lengths > 2], return_inverse=True, return_counts=True)
    share = np.bincount(level, lengths[lengths > 2]) / len(rows)
    rests = levels[(runs > 2) & (share >= 0.01)]
    resting = np.isin(values, rests)
    longest_run = 2 * _quantile(lengths[~resting], 0.995) + 1
    return longest_run, rests.tolist(), max(longest_run, 2 * int(lengths[resting].max(initial=0)))


def _without_spikes(values: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The median of each three rows."""
    middle, first = values[before], values[before[before]]
    return np.clip(middle, np.minimum(first, values), np.maximum(first, values))


def _spreads(values: np.ndarray, start: np.ndarray) -> list[float]:
    spreads: list[float] = []
    lag, enough = 1, np.count_nonzero(~np.isnan(values)) / 2
    stride = len(values) // _PAIRS * 2 + 1
    while True:
        later, earlier = slice(lag, None, stride), slice(None, -lag, stride)
        squares = np.square(values[later] - values[earlier])[start[later] == start[earlier]]
        squares = squares[~np.isnan(squares)]
        if len(squares) * stride <= enough:
            return np.maximum.accumulate(spreads or [1.0]).tolist()
        spreads.append(np.sqrt(squares.mean()))
        lag *= 2


def _quantile(counts: np.ndarray, share: float) -> int:
    return int(np.quantile(counts, share, method="higher")) if len(counts) else 1
