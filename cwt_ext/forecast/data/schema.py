"""What each column is for and how it is scaled, decided from the training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, no_such_column
from cwt_ext.forecast.data.cycles import (
    calendar_width,
    choose_context,
    choose_cycles,
    choose_season,
    shows_weekdays,
)
from cwt_ext.forecast.data.profile import Profile
from cwt_ext.forecast.data.split import TRAIN, VALIDATION
from cwt_ext.forecast.data.windows import WindowLayout
from cwt_ext.forecast.settings import Settings
from cwt_ext.tables import Spec, Table, column_kind

MOST_CHANNELS = 2_000
_MOST_CATEGORIES = 32
_FLAGGED_SHARE = 0.002
_GLITCH_RANGES = 15
_LARGEST_READING = 1e100
_UNINFORMATIVE = {
    "empty": "it has no reading in the training rows",
    "constant": "it does not change in the training rows",
    "counter": "it only counts rows",
}


@dataclass
class Column:
    """A column in use. Numbers have a centre and scale for each series; text has categories."""

    name: str
    centre: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    is_never_negative: bool = False
    is_sparse: bool = False  # mostly empty in the training rows, as laboratory values are
    closed: dict[str, list[list[int]]] = field(default_factory=dict)  # see `find_closed`
    profile: Profile | None = None  # for the numbers that windows hold

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Column":
        column = cls(**saved)
        if saved.get("profile") is not None:
            column.profile = Profile(**saved["profile"])
        return column

    @property
    def width(self) -> int:
        return len(self.categories) or 1


@dataclass
class Schema:
    """All that turns a table into tensors. It is saved with the model."""

    targets: list[Column]
    past: list[Column]
    known: list[Column]
    left_out: dict[str, str]  # column: why
    series: list[str | None]
    cycles: list[str]
    marks_series: bool
    flagged: list[str]  # the roles whose share of filled-in readings is an input
    window: int
    horizon: int
    season: int
    max_gap: int
    reading: Spec
    context: int = 1
    seasons: list[int] = field(default_factory=list)
    moving_days: bool = False

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        fields: dict[str, Any] = dict(saved, reading=Spec.from_json(saved["reading"]))
        for role in ("targets", "past", "known"):
            fields[role] = [Column.from_json(column) for column in saved[role]]
        return cls(**fields)

    @property
    def inputs(self) -> list[Column]:
        """The columns that windows hold, in order. A soft sensor does not see its targets."""
        return (self.targets if self.horizon else []) + self.past + self.known

    @property
    def future_reading(self) -> Spec:
        """How to read coming values of the known inputs, which may be one set for all series."""
        return self.reading.beside("future", (column.name for column in self.known))

    @property
    def lab_reading(self) -> Spec:
        """How to read laboratory values of the targets."""
        return self.reading.beside("samples", (column.name for column in self.targets))

    @property
    def layout(self) -> WindowLayout:
        return WindowLayout(
            self.window,
            self.horizon,
            self.season,
            targets=len(self.targets),
            past=sum(column.width for column in self.past),
            known=sum(column.width for column in self.known),
            calendar=calendar_width(self.cycles) + self.marks_series * len(self.series),
            flags=len(self.flagged),
            context=self.context,
            seasons=tuple(self.seasons),
            moving_days=self.moving_days,
        )


class Roles(NamedTuple):
    """The columns that the user named. The rest are past inputs."""

    target: list[str]
    known: list[str]
    drop: list[str]


def choose_schema(table: Table, parts: np.ndarray, settings: Settings, named: Roles) -> Schema:
    """Nothing here reads a test row."""
    frame, (targets, known, drop) = table.frame, named
    checked = parts == (VALIDATION if (parts == VALIDATION).any() else TRAIN)
    drop = [name for name in drop if name in frame or name not in table.spec.clocks]
    _check_roles(table, targets, known, drop)
    train = parts == TRAIN
    spans = {
        name: slice(span.start, span.start + int(train[span].sum()))
        for name, span in table.spans.items()
        if train[span.start]
    }
    left_out = dict.fromkeys(drop, "it was dropped")
    columns = {}
    for name in frame.columns:
        if name in drop or name in table.keys:
            continue
        validated = frame[name].notna().to_numpy()[checked].any()
        if name in targets:
            _check_target(frame[name][train], validated)
        elif reason := _reason_to_leave_out(frame[name][train], validated):
            left_out[name] = reason
            continue
        columns[name] = _describe(frame[name], train, list(spans.values()), name in targets)
        columns[name].is_sparse = bool(pd.isna(table.columns[name])[train].mean() > 0.5)

    longest = max(spans.values(), key=lambda span: span.stop - span.start)
    first_target = frame[targets[0]].to_numpy()[longest]
    season = settings.season or choose_season(table.grid, first_target)
    window = settings.window or _default_window(settings.horizon, season, len(first_target))
    max_gap = settings.max_gap
    cycles = choose_cycles(table.grid, frame.index[train]) if settings.calendar else []
    if "week" in cycles and not any(shows_weekdays(frame[name][train]) for name in targets):
        cycles.remove("week")
    seasons, context = choose_context(table.grid, season, cycles, settings.window)
    others = [name for name in columns if name not in targets]
    roles = {"targets": list(targets) if settings.horizon else [], "inputs": others}
    schema = Schema(
        targets=[columns[name] for name in targets],
        past=[columns[name] for name in sorted(others) if name not in known],
        known=[columns[name] for name in sorted(others) if name in known],
        left_out=left_out,
        series=list(spans),
        cycles=cycles,
        marks_series=settings.calendar and 1 < len(spans) <= _MOST_CATEGORIES,
        flagged=[
            role
            for role, names in roles.items()
            if names and missing_share(table, names)[train].mean() > _FLAGGED_SHARE
        ],
        window=window,
        horizon=settings.horizon,
        season=season,
        context=context,
        seasons=seasons,
        moving_days=settings.calendar and (table.grid.unit, table.grid.count) == ("month", 1),
        max_gap=_default_max_gap(window, first_target) if max_gap is None else max_gap,
        reading=table.spec.using(columns),
    )
    if not schema.inputs:
        raise InputError("horizon 0 estimates the target from other columns, and none is usable")
    if (channels := schema.layout.channels) > MOST_CHANNELS:
        raise InputError(f"{channels:,} inputs are over the limit of {MOST_CHANNELS:,}; use `drop`")
    return schema


def missing_share(table: Table, names: Sequence[str]) -> np.ndarray:
    """For each row, the share of these columns that have no reading."""
    none = np.zeros(len(table.frame))
    return sum((pd.isna(table.columns[name]) for name in names), none) / len(names)


def require_columns(table: Table, names: Sequence[str], role: str) -> None:
    for name in names:
        if name not in table.columns:
            if name in table.spec.clocks:
                raise InputError(f"{name!r} holds times, so it cannot be {role}")
            if "," in name and all(part in table.columns for part in name.split(",")):
                raise InputError(f"{name!r} is not one column; repeat the option for each name")
            raise no_such_column(name, f"({role})", table.columns)


def _check_roles(
    table: Table, targets: Sequence[str], known: Sequence[str], drop: Sequence[str]
) -> None:
    if not targets:
        raise InputError("name at least one target column")
    role_of = dict.fromkeys(table.keys, "a series column")
    for role, names in {"a target": targets, "known ahead": known, "to be dropped": drop}.items():
        require_columns(table, names, role)
        for name in names:
            if role_of.setdefault(name, role) != role:
                raise InputError(f"{name!r} cannot be both {role_of[name]} and {role}")


def _check_target(training: pd.Series, validated: bool) -> None:
    if training.isna().all() or not validated:
        part = "validation" if training.notna().any() else "training"
        raise InputError(
            f"the target {training.name!r} has no reading in the {part} rows; see `split`"
        )
    if training.dtype.kind != "f":
        raise InputError(
            f"the target {training.name!r} is text, such as {training.dropna().iloc[0]!r}; "
            "if some values mean missing, name them with `na`"
        )


def _reason_to_leave_out(training: pd.Series, validated: bool) -> str | None:
    kind = column_kind(training)
    if kind in _UNINFORMATIVE:
        return _UNINFORMATIVE[kind]
    if kind == "text" and training.nunique() > _MOST_CATEGORIES:
        return f"it is text with more than {_MOST_CATEGORIES} different values"
    return None if validated else "it has no reading in the validation rows"


def _describe(column: pd.Series, train: np.ndarray, spans: list[slice], is_target: bool) -> Column:
    name = str(column.name)
    if column.dtype.kind != "f":
        return Column(name, categories=sorted(map(str, column[train].dropna().unique())))
    values = column.to_numpy()
    pooled = _observed(values[train])
    if np.abs(pooled).max() > _LARGEST_READING:
        raise InputError(f"{name!r} has readings beyond {_LARGEST_READING:g}; see `valid`")
    if not is_target and np.isin(pooled, (0, 1)).all():
        return Column(name, [0.0] * len(spans), [1.0] * len(spans))
    centre, scale = zip(*_moments(values, spans, pooled), strict=True)
    return Column(name, list(centre), list(scale), is_never_negative=bool(pooled.min() >= 0))


def _moments(
    values: np.ndarray, spans: list[slice], pooled: np.ndarray
) -> Iterator[tuple[float, float]]:
    pooled = _without_glitches(pooled)
    fallback = float(pooled.std()) if np.ptp(pooled) > 0 else 1.0
    for span in spans:
        own = _observed(values[span])
        own = _without_glitches(own) if len(own) else pooled
        yield float(own.mean()), float(own.std()) if np.ptp(own) > 0 else fallback


def _without_glitches(values: np.ndarray) -> np.ndarray:
    """Leave out the odd reading so far from the rest that it would squash them to nothing."""
    ordered, few = np.sort(values), len(values) // 200 + (len(values) > 20)
    low, high = ordered[few], ordered[-1 - few]
    reach = _GLITCH_RANGES * (high - low) or np.inf
    return values[(values >= low - reach) & (values <= high + reach)]


def _default_max_gap(window: int, target: np.ndarray) -> int:
    """The pauses of a target that is read only now and then, as by a laboratory, are not long."""
    pauses = np.diff(np.flatnonzero(~np.isnan(target)))
    return max(3, window // 4, 2 * int(np.median(pauses)) if len(pauses) else 0)


def _observed(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _default_window(horizon: int, season: int, training_rows: int) -> int:
    usual = max(1, min(max(48, min(2 * horizon, 336)), training_rows // 5))
    # A few rows more than a season show how the latest rows differ from the last season's.
    seasonal = min(season + 4, 3 * training_rows // 4 - horizon)
    return max(usual, seasonal) if 1 < season <= 336 and seasonal > season else usual
