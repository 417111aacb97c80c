"""The input check: which readings of a table are unlike those that the model learnt from.

A real change and a fault look alike, so nothing is decided here. Each doubtful column gets a
second version, as it would read if the change had not happened, and an age for every value that
is not a fresh reading. `evaluation.scenarios` forecasts from both versions.
"""

from dataclasses import dataclass, field

import numpy as np

from cwt_ext.forecast.data.profile import GLITCH, Profile
from cwt_ext.forecast.data.rows import count_marked, last_marked, rolling_max, rolling_span
from cwt_ext.forecast.data.trace import Trace

# In widths of the training range: a reading is doubted, no longer believed, and of no use.
OUTSIDE, FAR, HOPELESS = 0.2, 1.0, 3.0
_STRANGE = 1.5  # times the largest such move in training
_LASTING = 0.05  # of the rows
_RARE = 8  # more jumps than these are how the process behaves


@dataclass(frozen=True)
class Shift:
    """A column without its jumps. Each array has a value for every row."""

    path: np.ndarray  # the sum of the ordinary changes
    jumps: np.ndarray
    applies: np.ndarray  # whether the window that ends here holds a jump
    is_flat: np.ndarray  # whether it has moved too far even without them
    earlier: np.ndarray  # the value here, had it not jumped


@dataclass(frozen=True)
class Finding:
    """What is in doubt about one column. Each array has a value for every row."""

    name: str
    role: str  # "targets", "past" or "known"
    channel: int
    marks: dict[str, np.ndarray]  # by kind of flag
    age: np.ndarray  # of the last real reading; 0 where there is no doubt
    values: np.ndarray  # as the model would read them
    labels: int = 0  # for text, how many channels it has
    profile: Profile | None = None
    held: np.ndarray | None = None  # the last plausible value, if some are frozen or out of range
    faulty: np.ndarray | None = None  # where that is likelier than the reading
    shift: Shift | None = None
    moves: np.ndarray | None = None  # the rows at which it jumps, or leaps out of range or back


@dataclass(frozen=True)
class Findings:
    measured: np.ndarray  # (rows, targets): a reading, and not of a frozen sensor
    series: np.ndarray  # of each row
    window: int
    columns: list[Finding] = field(default_factory=list)  # only those in some doubt

    def strange(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that no model should learn from: faults, and jumps if they are rare.

        An input that leapt out of its range and has stayed there for long has moved for good.
        """
        strange = np.zeros(len(rows), bool)
        for column in self.columns:
            strange |= np.abs(column.values) >= GLITCH
            if column.moves is not None and np.count_nonzero(column.moves & rows) <= _RARE:
                strange |= column.moves
            if column.role == "targets":
                strange |= column.marks.get("frozen", False)
            elif column.role == "past" and column.faulty is not None and column.held is not None:
                leapt = rows & column.faulty & column.marks.get("out_of_range", False)
                lasting = self._has_lasted(leapt, rows)
                strange |= leapt & (~lasting | column.marks.get("frozen", False))
        return strange & rows

    def _has_lasted(self, marked: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The long marked stretches that reach the last of their series' `rows`."""
        last = np.full(self.series[-1] + 1, -1)
        np.maximum.at(last, self.series[rows & ~marked], np.flatnonzero(rows & ~marked))
        ongoing = marked & (np.arange(len(rows)) > last[self.series])
        long = np.maximum(_LASTING * np.bincount(self.series, rows), 2 * self.window)
        return ongoing & (np.bincount(self.series, ongoing) >= long)[self.series]


def check_numbers(
    name: str, role: str, channel: int, trace: Trace, profile: Profile, window: int
) -> Finding | None:
    """`window` is how many rows of the column a forecast reads."""
    values, since, rows = trace.values, trace.last_read, np.arange(len(trace.values))
    missing = trace.missed >= profile.pause
    frozen = (trace.run > profile.longest_run) & (role != "known")  # a plan may stay as it is
    if frozen.any():
        resting = np.isin(trace.readings[since], profile.rests)
        frozen &= ~resting | (trace.run > profile.longest_rest)
        since = np.where(frozen, trace.run_start - 1, since)  # it may have died with a jump

    excess = profile.excess(values)
    outside = leapt = excess > OUTSIDE
    inside = rows
    if outside.any():  # real values drift out of their range, and faulty ones leap
        inside = last_marked(trace.present & ~outside)
        leap = np.abs(values[np.minimum(inside + 1, rows)] - values[inside])
        leapt = outside & np.where(
            inside >= trace.start, leap > _STRANGE * profile.jump, excess > FAR
        )

    # Jumps count from the last plausible reading, or the end of a fault would pass for one.
    first = (rows - window + 1).clip(trace.start)
    first = np.minimum(inside[first], np.where(frozen, since, rows)[first]).clip(trace.start)
    shift = _shift(trace, profile, missing, leapt, first, window, role == "targets")
    if not (shift or missing.any() or frozen.any() or outside.any()):
        return None

    if role == "targets":  # it may leave its range by growing
        sudden = shift is not None and last_marked(shift.applies) > inside
        outside, doubted, faulty = outside & (sudden | (excess > FAR)), missing | frozen, frozen
    else:
        since = np.where(outside, np.minimum(since, inside), since)
        doubted, faulty = missing | frozen | outside, frozen | leapt
    held = None
    if (frozen | doubted & outside).any():
        held = np.where(since >= trace.start, values[since], np.where(outside, 0, values))
    age = np.where(doubted, trace.age(since), 0).astype(np.float32)
    moves = (leapt != leapt[trace.before]) & (role == "past")
    if shift is not None and role != "known":
        moves |= shift.jumps | (shift.is_flat > shift.is_flat[trace.before])
    if shift is not None and role != "targets":
        erratic = count_marked(shift.jumps, first, rows) > 2  # then its changes are of no use
        noisy = erratic & (last_marked(leapt) >= first)
        # Noise falls inside the range by chance, so the last real reading came before the jumps.
        before = since[last_marked(~shift.applies)]
        shift.is_flat[noisy], shift.earlier[noisy] = True, values[before.clip(trace.start)][noisy]
        # A jump hides the ordinary change of its row, and between many no reading is real.
        age = np.maximum(age, np.where(erratic, np.inf, shift.applies))
    marks = {"out_of_range": outside, "missing": missing, "frozen": frozen}
    marks = {kind: marked for kind, marked in marks.items() if marked.any()}
    return Finding(name, role, channel, marks, age, values, 0, profile, held, faulty, shift, moves)


def check_labels(
    name: str, role: str, channel: int, labels: int, trace: Trace, pause: float
) -> Finding | None:
    """The trace holds each label's position, and -1 for one that the training rows lack."""
    marks = {"new_label": trace.values == -1, "missing": trace.missed >= pause}
    marks = {kind: rows for kind, rows in marks.items() if rows.any()}
    if not marks:
        return None
    age = np.any([*marks.values()], axis=0).astype(np.float32)
    return Finding(name, role, channel, marks, age, trace.values, labels)


def _shift(
    trace: Trace,
    profile: Profile,
    missing: np.ndarray,
    leapt: np.ndarray,
    first: np.ndarray,
    window: int,
    is_target: bool,
) -> Shift | None:
    """A model takes a shutdown or a meter's reset for a swing, and forecasts its reversal.

    `first` is, for each row, the first row that its window remembers.
    """
    values = trace.values
    changes = (values - values[trace.before]) * (trace.last_read[trace.before] >= trace.start)
    jumps = (np.abs(changes) > _STRANGE * profile.jump) & ~missing[trace.before]
    if not jumps.any() and not (is_target and np.ptp(values) > _STRANGE * profile.span):
        return None
    # In a series that grows, the changes grow with the level.
    level = rolling_max(np.where(leapt, profile.high, values), window, trace.start) - trace.zero
    top = profile.high - trace.zero
    growth = np.where(profile.low >= trace.zero - 1e-6, level / top.clip(1e-6), 1).clip(1)
    limit = _STRANGE * profile.jump * growth[trace.before]
    jumps &= np.abs(changes) > limit
    path = np.cumsum(np.where(jumps, profile.drift, changes))
    is_flat = np.zeros_like(jumps)
    if is_target:
        is_flat = rolling_span(path, window, trace.start) > _STRANGE * profile.span * growth[first]
    applies = is_flat | (last_marked(jumps) > first)
    if not applies.any():
        return None
    earlier = values[first] + np.where(is_flat, 0, path - path[first])
    has_returned = np.abs(values - earlier) <= limit[first]
    return Shift(path, jumps, applies, is_flat, np.where(has_returned, values, earlier))
