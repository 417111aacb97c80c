"""Forecasts from doubtful windows: right, or with an interval that says that they may not be.

The model is run on each way of taking the readings, and the interval spans the outcomes. Where a
value is old, the model is also run with it moved as far as it usually moves in that time, and the
difference is added to the interval as an independent error.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.bounds import bounded
from cwt_ext.forecast.data.check import Finding
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.rows import count_marked, last_marked
from cwt_ext.forecast.data.windows import Edit, Memo
from cwt_ext.forecast.evaluation.intervals import normal_widths
from cwt_ext.forecast.models import Model

_OVERSHOOT = 0.5  # a model answers too weakly to what it has never seen
_REMEMBERED = 8  # a gap matters for this many times its length
_PATHS, _PATH_ROWS = 4, 32
_MATERIAL = 0.5  # of the interval; a fault that has ended is flagged while it adds this much

Edits = dict[int, Edit]


@dataclass(frozen=True)
class Outcome:
    forecast: np.ndarray  # (origins, steps, targets), in the table's units
    intervals: dict[float, tuple[np.ndarray, np.ndarray]]  # by level, the lower and upper ends
    flags: dict[str, np.ndarray]  # such as "frozen:OT", for each origin


def point_forecast(model: Model, data: Dataset, origins: np.ndarray) -> np.ndarray:
    """(origins, steps, targets), in the table's units."""
    return Scenarios(model, data, origins).forecast


class Scenarios:
    """The forecasts from some origins, with the readings believed and with them repaired."""

    def __init__(
        self, model: Model, data: Dataset, origins: np.ndarray, bias: np.ndarray | None = None
    ) -> None:
        """`bias`, (rows, targets), is added to every forecast from a row."""
        self._bias = bias
        self._model, self._data, self._origins = model, data, origins
        self._first = np.maximum(origins - data.schema.window + 1, data.start[origins])
        self._findings = data.findings.columns
        self._repairs = {f.channel: _repair(f) for f in self._findings if _is_repaired(f)}
        self._memos = (
            {(): Memo(), self._of_targets(self._repairs): Memo()} if self._findings else {}
        )

        self._believed = self._repaired = self._run(origins)
        differs, distrusted = np.zeros((2, len(origins)), bool)
        for finding in self._findings:
            if finding.shift is not None and finding.role != "known":
                distrusted |= finding.shift.applies[origins]
            if finding.role == "past" and finding.faulty is not None:
                differs |= self._may_be_wrong(finding)
                distrusted |= self._holds(finding, finding.faulty)
        self._confirmed = self._foreseen() if distrusted.any() else distrusted
        forecast = self._believed.copy()
        if (differs := differs | distrusted).any():
            self._repaired = self._believed.copy()
            self._repaired[differs] = self._run_repaired(origins[differs])
            distrusted = distrusted & ~self._confirmed
            forecast[distrusted] = self._repaired[distrusted]
        self.forecast = bounded(forecast, data, origins)

    def outcome(self, levels: Sequence[float], half_widths: np.ndarray) -> Outcome:
        """`half_widths`, (levels, origins, steps, targets), are those for ordinary windows."""
        data, origins = self._data, self._origins
        low = high = self.forecast
        variance, normal = np.zeros(0), normal_widths(levels)
        flags: dict[str, np.ndarray] = {}
        if self._findings:
            low, high, variance = low.copy(), high.copy(), np.zeros_like(low)
            for among, other in self._alternatives():
                low[among], high[among] = np.fmin(low[among], other), np.fmax(high[among], other)
        for finding in self._findings:
            among, effect = self._effect_of_age(finding)
            variance[among] += effect**2
            matters = np.zeros(len(origins), bool)
            if len(levels):
                doubt = (high - low) / 2
                doubt[among] += normal[-1] * effect
                matters = (doubt > _MATERIAL * half_widths[-1]).any(axis=(1, 2))
            flags |= self._flags(finding, matters)

        intervals = {}
        for level, z, width in zip(levels, normal, half_widths, strict=True):
            if self._findings:
                width = np.sqrt(width**2 + z**2 * variance)
            lower, upper = bounded(np.stack([low - width, high + width]), data, origins)
            intervals[level] = lower, upper
        return Outcome(self.forecast, intervals, flags)

    def _run(self, origins: np.ndarray, edits: Edits | None = None) -> np.ndarray:
        data = self._data
        windows = replace(data.windows, edits=edits, memo=self._memos.get(self._of_targets(edits)))
        forecast = data.unscaled(self._model.predict(windows, data.tensor(origins)), origins)
        if not np.isfinite(forecast).all():
            time = data.times[origins[~np.isfinite(forecast).all(axis=(1, 2))][0]]
            raise InputError(f"the forecast from {time} is not finite; check its window")
        return forecast if self._bias is None else forecast + self._bias[origins, None]

    def _of_targets(self, edits: Edits | None) -> tuple[Edit, ...]:
        own = self._data.schema.layout.own
        return tuple(edit for channel, edit in (edits or {}).items() if channel < own)

    def _run_repaired(self, origins: np.ndarray, edits: Edits | None = None) -> np.ndarray:
        """The model forecasts from a target's level before its jumps, which are added after."""
        return self._run(origins, self._repairs | (edits or {})) + self._jumped(origins)

    def _jumped(self, origins: np.ndarray) -> np.ndarray:
        """How far each target has jumped, in the table's units: (origins, 1, targets)."""
        jumped = np.zeros((len(origins), 1, len(self._data.schema.targets)))
        for finding in self._findings:
            if finding.role == "targets" and (shift := finding.shift):
                size = finding.values[origins] - shift.earlier[origins]
                jumped[:, 0, finding.channel] = size * shift.applies[origins]
        return jumped * self._data.scale(origins)

    def _last(self, finding: Finding) -> np.ndarray:
        """The last row of this column that each forecast reads."""
        return self._origins + (self._data.schema.horizon if finding.role == "known" else 0)

    def _holds(self, finding: Finding, marked: np.ndarray) -> np.ndarray:
        return count_marked(marked, self._first, self._last(finding)) > 0

    def _may_be_wrong(self, finding: Finding) -> np.ndarray:
        """The origins for which repairing this column changes what the model reads."""
        wrong = np.zeros(len(self._origins), bool)
        if finding.held is not None:
            wrong |= self._holds(finding, finding.held != finding.values)
        return (
            wrong if finding.shift is None else wrong | finding.shift.applies[self._last(finding)]
        )

    def _foreseen(self) -> np.ndarray:
        """Whether the model has foreseen a target's record move since the last surprise.

        It shows that the readings which led up to it were real.
        """
        data, origins = self._data, self._origins
        foreseen, surprises = np.zeros((2, len(data.times)), bool)
        for finding in self._findings:
            if finding.role == "past" and finding.moves is not None:
                surprises |= finding.moves
        for number, column in enumerate(data.schema.targets if data.schema.horizon else []):
            changes = np.diff(data.latest[:, number], prepend=np.nan)
            rows = np.flatnonzero(data.start != np.arange(len(changes)))
            rows = rows[(rows <= origins.max()) & (rows > self._first.min())]
            rows = rows[rows + data.schema.horizon <= data.stop[rows]]
            usual = column.profile.jump if column.profile else np.inf
            rows = rows[np.abs(changes[rows]) > usual * data.scale(rows)[:, 0, number]]
            if len(rows):
                error = self._run(rows - 1)[:, 0, number] - data.latest[rows, number]
                is_near = np.abs(error) < np.abs(changes[rows]) / 2
                foreseen[rows[is_near]] = surprises[rows[~is_near]] = True
        since = np.maximum(last_marked(surprises)[origins], self._first)
        return last_marked(foreseen)[origins] > since

    def _alternatives(self) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """What may happen instead, each with the origins that it is for."""
        origins = self._origins
        believed, repaired = self._believed, self._repaired
        yield slice(None), repaired
        yield slice(None), believed + _OVERSHOOT * (believed - repaired)
        # The sensor may have jumped while the process did not.
        yield slice(None), repaired - self._jumped(origins) * ~self._confirmed[:, None, None]
        for finding in self._findings:
            if finding.labels:
                among = self._holds(finding, finding.age > 0)
                for label in range(finding.labels * among.any()):
                    yield among, self._run_repaired(origins[among], _relabel(finding, label))
            elif finding.role == "known" and (among := self._may_be_wrong(finding)).any():
                edit = _repair(finding, self._data.schema.horizon)
                other = self._run_repaired(origins[among], {finding.channel: edit})
                yield among, other
                yield among, repaired[among] + _OVERSHOOT * (repaired[among] - other)
            elif finding.role == "targets":
                yield from self._alternatives_of_target(finding)

    def _alternatives_of_target(self, finding: Finding) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        data, origins, number = self._data, self._origins, finding.channel
        values, scale = finding.values, data.scale(origins)[..., number]

        def moved_by(among: np.ndarray, move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            other = self.forecast[among]
            other[..., number] += (move * scale)[among]
            return among, other

        if finding.held is not None:  # it froze, and may have dropped as it did
            yield moved_by(finding.age[origins] > 0, (finding.held - values)[origins, None])
        if finding.shift is not None:  # a ramp may go on
            pace = (values - values[np.maximum(np.arange(len(values)) - 1, data.start)])[origins]
            among = finding.shift.is_flat[origins] & ~finding.shift.jumps[origins]
            yield moved_by(among, pace[:, None] * np.array(data.schema.layout.leads))
        outside = finding.marks.get("out_of_range")
        if outside is not None and (among := outside[origins]).any():
            # At a new level it may well behave as it did at the old one.
            running = np.append(0, np.cumsum(values))
            level = np.zeros(len(values))
            level[origins] = (running[origins + 1] - running[self._first]) / data.schema.window
            other = self._run(origins[among], {number: lambda v, _, origins: v - level[origins]})
            other[..., number] += (level[origins, None] * scale)[among]
            yield among, other

    def _effect_of_age(self, finding: Finding) -> tuple[np.ndarray, np.ndarray]:
        """The origins whose window holds old values, and how far their error moves a forecast."""
        data, origins, age = self._data, self._origins, finding.age
        lasting = np.minimum(_REMEMBERED * age, data.schema.window - 1)
        reach = np.maximum.accumulate(np.where(age, np.arange(len(age)) + lasting.astype(int), -1))
        among = reach[self._last(finding)] >= origins
        if finding.profile is None or not among.any():
            return among, np.zeros_like(self.forecast[among])
        spread, repair = finding.profile.spread, self._repairs.get(finding.channel)
        earliest = data.windows.earliest.cpu().numpy()

        def variance(path: np.ndarray | None, chosen: np.ndarray) -> np.ndarray:
            def moved(values: np.ndarray, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
                # A window repeats the first row after a long gap, which is as far off in time.
                resumed = (rows == earliest[origins]) & (rows > data.start[origins])
                error = spread(np.maximum(age[rows], np.cumsum(resumed[::-1], axis=0)[::-1] - 1))
                if path is not None:
                    back = np.abs(origins - rows).clip(max=len(path) - 1)
                    error = path[back] * (error / spread(back).clip(1e-12)).clip(max=1)
                return (repair(values, rows, origins) if repair else values) + error

            forecast = self._run_repaired(origins[chosen], {finding.channel: moved})
            return np.square(forecast - self._repaired[chosen])

        # A model may lean on the level, which is unknown, or on the latest changes, which are too.
        total = variance(None, among)
        if (long := among & self._holds(finding, age > 2)).any():
            for path in finding.profile.paths(min(data.schema.window, _PATH_ROWS), _PATHS):
                total[long[among]] += variance(path, long)
        return among, np.sqrt(total)

    def _flags(self, finding: Finding, matters: np.ndarray) -> dict[str, np.ndarray]:
        origins, flags = self._origins, {}
        for kind, marked in finding.marks.items():
            lasts = count_marked(marked, origins, self._last(finding)) > 0
            flags[kind] = lasts | matters & self._holds(finding, marked)
        if finding.shift is not None:
            flags["jump"] = finding.shift.applies[self._last(finding)]
        return {f"{kind}:{finding.name}": rows for kind, rows in flags.items() if rows.any()}


def _is_repaired(finding: Finding) -> bool:
    """What is known ahead is believed, and a frozen target is held already."""
    is_held = finding.role == "past" and finding.held is not None
    return is_held or (finding.shift is not None and finding.role != "known")


def _repair(finding: Finding, lead: int = 0) -> Edit:
    """The column as if it had gone on from its last plausible value, and never jumped.

    A forecast reads it up to `lead` rows after the origin.
    """
    held, shift = None if finding.role == "targets" else finding.held, finding.shift

    def repair(values: np.ndarray, rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
        values = values if held is None else held[rows]
        if shift is None:
            return values
        last = origins + lead
        path = np.where(shift.is_flat[last], 0, shift.path[rows] - shift.path[last])
        return np.where(shift.applies[last], shift.earlier[last] + path, values)

    return repair


def _relabel(finding: Finding, label: int) -> Edits:
    def one_hot(value: bool) -> Callable[..., np.ndarray]:
        return lambda values, rows, _: np.where(finding.age[rows] > 0, value, values)

    return {finding.channel + each: one_hot(each == label) for each in range(finding.labels)}
