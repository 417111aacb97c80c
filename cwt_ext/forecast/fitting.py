"""From a table to a fitted model: learn, choose, calibrate, and learn again up to the test rows."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.absences import refuse_absent_zeros, refuse_stray_dates
from cwt_ext.forecast.data.cutoff import TrainingCutoff
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.future import padded
from cwt_ext.forecast.data.schema import Roles, choose_schema
from cwt_ext.forecast.data.split import TEST, TRAIN, UNUSED, VALIDATION, split_rows
from cwt_ext.forecast.data.windows import spread_out
from cwt_ext.forecast.evaluation.frames import require_room
from cwt_ext.forecast.evaluation.intervals import Calibration
from cwt_ext.forecast.evaluation.scenarios import point_forecast
from cwt_ext.forecast.fitted import Fitted
from cwt_ext.forecast.models import Model, Task, model_class
from cwt_ext.forecast.models.classical import Classical
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import EpochCallback
from cwt_ext.forecast.training.ranks import Ranks
from cwt_ext.forecast.training.run import TrainingRun
from cwt_ext.tables import Table

_FEWEST_WINDOWS = {"training": 8, "validation": 2}
_FEWEST_ERRORS = 3
_HORIZONS_TO_CALIBRATE = 20
_WINDOWS_COMPARED, _WINDOWS_FOR_DRIFT = 512, 8_192


class _TooFewRows(InputError):
    pass


@dataclass(frozen=True)
class _Plan:
    """The origins that a fit uses."""

    data: Dataset
    parts: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    calibrating: Dataset
    checked: np.ndarray  # in `calibrating`; their errors give the intervals
    not_backtested: str | None = None

    @classmethod
    def usual(cls, table: Table, parts: np.ndarray, settings: Settings, roles: Roles) -> Self:
        data = _encoded(table, parts, settings, roles)
        train, validation = (
            _learnable(data, parts == part, name, settings)
            for name, part in {"training": TRAIN, "validation": VALIDATION}.items()
        )
        checked, tested = (
            data.origins(parts == part, settings.origin_time) for part in (VALIDATION, TEST)
        )
        for name, origins in {"validation": checked, "test": tested}.items():
            if not len(origins):
                at = f" from origin_time {settings.origin_time}" if settings.origin_time else ""
                raise _TooFewRows(
                    f"the {name} rows hold no horizon of {settings.horizon}{at} with a reading of "
                    "the target; see `split`"
                )
        require_room(len(tested), data.schema)
        return cls(data, parts, train, validation, data, checked)

    @classmethod
    def short(
        cls, table: Table, parts: np.ndarray, settings: Settings, roles: Roles
    ) -> Self | None:
        """For a table whose parts hold no whole horizon. None if it is too short even so.

        Nothing is learnt or chosen, so every row before the test can calibrate: the origin rolls
        through them, and each forecast is scored as far as they reach.
        """
        parts = np.where(parts == VALIDATION, TRAIN, parts)
        data, horizon = _encoded(table, parts, settings, roles), settings.horizon
        position = np.arange(len(parts)) - data.start
        early = Dataset(padded(table, horizon, parts == TRAIN), data.schema, data.windows.device)
        checked = early.origins(np.ones(len(early.times), bool))
        seasoned = checked[checked - early.start[checked] >= data.schema.season]
        checked = seasoned if len(seasoned) >= _FEWEST_ERRORS else checked
        checked = early.at_time_of_day(checked, settings.origin_time)
        tested = (parts == TEST) & (position >= data.schema.window)
        steps = np.bincount(data.series, tested & data.findings.measured.any(axis=1)).max()
        if len(checked) < _FEWEST_ERRORS or not steps or position.max() + 1 < 2 * horizon:
            return None
        note = (
            f"The table is too short to validate a horizon of {horizon}, so the forecast is from "
            "the target's own past alone, and its intervals from few errors."
        )
        if steps < horizon:
            note += f" Steps after the first {steps:g} could not be back-tested."
        return cls(data, parts, checked[:0], checked[:0], early, checked, note)


def fit_table(
    table: Table, settings: Settings, roles: Roles, progress: EpochCallback | None, run: TrainingRun
) -> Fitted:
    plan = _plan(table, settings, roles)
    data, parts, schema = plan.data, plan.parts, plan.data.schema
    model = model_class(settings.model)(settings, schema.layout)
    run.begin(table, settings, **roles._asdict())
    train, validation = data.tensor(plan.train), data.tensor(plan.validation)
    model.fit(Task(data.windows, train, validation, progress, run))
    _follow_rank_zero(model, run.ranks)

    forecast = point_forecast(model, plan.calibrating, plan.checked)
    actual = plan.calibrating.actual[plan.calibrating.horizons(plan.checked)]
    squares = np.ma.masked_invalid(np.square(forecast - actual))
    learnt = data.learnable(parts < TEST, settings.origin_time)
    data.measure(parts < TEST)
    calibration = _calibrate(model, plan, forecast, settings)
    # With the choices made and the intervals measured, the validation rows can teach too. A bare
    # model is for reproducing studies, which learn from the training rows alone.
    if settings.linear:
        train_further(model, data, learnt, None, run)

    summary = {
        "split": _describe_split(table, parts),
        "training_windows": len(plan.train),
        "learnt_windows": len(learnt),
        "validation_rmse": float(np.sqrt(squares.mean())),
        "validation_rmse_by_target": np.ma.sqrt(squares.mean(axis=(0, 1))).tolist(),
        "not_backtested": plan.not_backtested,
        "updated": False,
    }
    if table.series is not None:
        summary["validation_rmse_by_series"] = _rmse_by_series(plan, squares)
    test_rows = data.times[parts == TEST].nunique() if (parts == UNUSED).any() else None
    seen = TrainingCutoff.of(data, parts < TEST, test_rows)
    return Fitted(schema, model, calibration, seen, seen, summary)


def train_further(
    model: Model,
    data: Dataset,
    origins: np.ndarray,
    progress: EpochCallback | None,
    run: TrainingRun,
) -> None:
    learnt = data.tensor(origins)
    model.update(Task(data.windows, learnt, learnt[:0], progress, run))
    _follow_rank_zero(model, run.ranks)


def _rmse_by_series(plan: _Plan, squares: np.ma.MaskedArray) -> dict[str, Any]:
    data = plan.calibrating
    names = np.array(list(data.table.spans))[data.series[plan.checked]]
    targets = [column.name for column in data.schema.targets]
    means = (
        pd.DataFrame(squares.mean(axis=1).filled(np.nan), names, targets).groupby(level=0).mean()
    )
    return {name: (means[name].dropna() ** 0.5).to_dict() for name in targets}


def _calibrate(model: Model, plan: _Plan, forecast: np.ndarray, settings: Settings) -> Calibration:
    """Few validation errors are joined by the latest training errors, if those are a fair guide."""
    data, origins = plan.calibrating, plan.checked
    wanted = _HORIZONS_TO_CALIBRATE * data.schema.layout.steps
    if len(origins) < wanted and len(plan.train) and not _learns_everything(settings):
        earlier = data.origins(plan.parts < TEST, settings.origin_time)
        origins = np.sort(earlier[np.argsort(data.times[earlier], kind="stable")[-wanted:]])
        forecast = point_forecast(model, data, origins)
    short_history = _cost_of_short_history(model, data, origins, forecast)
    calibration = Calibration.fit(data, origins, forecast, settings.intervals, short_history)
    if settings.horizon:
        return calibration
    origins = np.union1d(plan.train, plan.validation)
    origins = spread_out(torch.from_numpy(origins), _WINDOWS_FOR_DRIFT).numpy()
    forecast = point_forecast(model, data, origins)
    return calibration.allowing_for_drift(data, origins, forecast, settings.intervals)


def _cost_of_short_history(
    model: Model, data: Dataset, origins: np.ndarray, forecast: np.ndarray
) -> np.ndarray:
    """For each target, how much the errors grow if a forecast gets its window and no more."""
    layout, windows = data.schema.layout, data.windows
    if layout.context <= layout.window:
        return np.ones(layout.targets)
    some = spread_out(torch.arange(len(origins)), _WINDOWS_COMPARED).numpy()
    cut, rows = copy(data), torch.arange(len(windows.inputs), device=windows.device)
    cut.windows = replace(windows, earliest=windows.earliest.maximum(rows - layout.window + 1))
    actual = data.actual[data.horizons(origins[some])]
    short, whole = (
        np.nansum(np.abs(each - actual) / data.scale(origins[some]), axis=(0, 1))
        for each in (point_forecast(model, cut, origins[some]), forecast[some])
    )
    return (short / whole.clip(1e-9)).clip(1, 20)


def _learns_everything(settings: Settings) -> bool:
    """Such a model needs training rows, and its errors on them are too small."""
    return not settings.linear or issubclass(model_class(settings.model), Classical)


def _plan(table: Table, settings: Settings, roles: Roles) -> _Plan:
    parts = split_rows(table, settings.split, settings.horizon)
    refuse_stray_dates(table, parts, settings.split)
    refuse_absent_zeros(table, roles.target)
    try:
        return _Plan.usual(table, parts, settings, roles)
    except _TooFewRows:
        if _learns_everything(settings) or not settings.horizon or settings.split != Settings.split:
            raise
        if (plan := _Plan.short(table, parts, settings, roles)) is None:
            raise
        return plan


def _encoded(table: Table, parts: np.ndarray, settings: Settings, roles: Roles) -> Dataset:
    data = Dataset(table, choose_schema(table, parts, settings, roles), settings.torch_device)
    data.measure(parts == TRAIN)
    return data


def _learnable(data: Dataset, rows: np.ndarray, part: str, settings: Settings) -> np.ndarray:
    origins = data.learnable(rows, settings.origin_time)
    if len(origins) < _FEWEST_WINDOWS[part]:
        raise _TooFewRows(
            f"too few rows: the {rows.sum():,} {part} rows give {len(origins)} windows of "
            f"{data.schema.window} with a horizon of {data.schema.horizon} and a reading, and "
            f"{_FEWEST_WINDOWS[part]} are needed; shorten `window` or `horizon`, "
            "or see `split` and `max_gap`"
        )
    return origins


def _follow_rank_zero(model: Model, ranks: Ranks) -> None:
    """Unlike machines round differently, which could tip a choice that each makes for itself."""
    if ranks.size > 1:
        choices, tensors = ranks.on_rank_zero(
            lambda: (model.choices, {name: t.cpu().clone() for name, t in model.tensors().items()})
        )
        model.restore(tensors, choices)


def _describe_split(table: Table, parts: np.ndarray) -> dict[str, Any]:
    described = {}
    for name, part in {"train": TRAIN, "validation": VALIDATION, "test": TEST}.items():
        times = table.frame.index[parts == part]
        start, end = (str(times.min()), str(times.max())) if len(times) else (None, None)
        described[name] = {"rows": len(times), "start": start, "end": end}
    return described
