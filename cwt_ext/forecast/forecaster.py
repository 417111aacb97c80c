"""The forecaster: tables in, tables out."""

import os
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from cwt_ext._json_types import DAMAGE
from cwt_ext.errors import InputError
from cwt_ext.forecast import storage
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.future import extend, padded
from cwt_ext.forecast.data.schema import Roles, require_columns
from cwt_ext.forecast.evaluation.drift import drift
from cwt_ext.forecast.evaluation.drivers import find_drivers
from cwt_ext.forecast.evaluation.flags import warn
from cwt_ext.forecast.evaluation.frames import forecast_frame, require_room
from cwt_ext.forecast.evaluation.lab import Correction, place_samples, with_samples
from cwt_ext.forecast.evaluation.scenarios import Outcome, Scenarios, point_forecast
from cwt_ext.forecast.evaluation.scores import score
from cwt_ext.forecast.fitted import Fitted
from cwt_ext.forecast.fitting import fit_table
from cwt_ext.forecast.migrations import migrate
from cwt_ext.forecast.models import model_class
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import EpochCallback
from cwt_ext.forecast.training.run import TrainingRun
from cwt_ext.forecast.updating import updated
from cwt_ext.tables import Source, Table, as_table

_MOST_TRACKED = 2_048

Names = str | Iterable[str] | None


class Forecaster:
    """Learns to forecast columns of a table. The keyword arguments are those of `Settings`."""

    def __init__(self, window: int | None = None, horizon: int = 1, **settings: Any) -> None:
        defaults = model_class(settings.get("model", Settings.model)).defaults
        self.settings = Settings(window, horizon, **defaults | settings)
        self._fitted: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise InputError("the forecaster is not fitted yet: call fit() or Forecaster.load()")
        return self._fitted

    def fit(
        self,
        table: Source,
        target: Names,
        *,
        known: Names = (),
        drop: Names = (),
        progress: EpochCallback | None = None,
        run: TrainingRun | None = None,
        **reading: Any,
    ) -> Self:
        """Train on the training rows and make every choice on the validation rows.

        Other columns are past inputs, unless they are `known` ahead or in `drop`. `reading` takes
        the options of `as_table`, such as `time` and `series`. `run` is from `training_run`.
        """
        roles = Roles(_names(target), _names(known), _names(drop))
        options: dict[str, Any] = {"unused": roles.drop} | reading
        tidy = as_table(table, **options)
        self._fitted = fit_table(tidy, self.settings, roles, progress, run or TrainingRun())
        return self

    def update(
        self,
        table: Source,
        *,
        trial: bool = True,
        progress: EpochCallback | None = None,
        run: TrainingRun | None = None,
    ) -> Self:
        """Take in new rows, with or without the history before them. None can be scored again.

        The intervals are recalibrated. The weights are trained further if that passes a trial on
        the newest rows, or with `trial=False` in any case. The trial refuses a column that seems
        to be in another unit. An interrupted update changes nothing.
        """
        fitted, run = self.fitted, run or TrainingRun()
        data = Dataset(
            self.with_targets(table), deepcopy(fitted.schema), self.settings.torch_device
        )
        data.refuse_hopeless()
        start = [asdict(fitted.seen), *map(asdict, fitted.model.history)]
        run.begin(data.table, self.settings, start=start)
        self._fitted = updated(fitted, data, self.settings, trial, progress, run)
        return self

    def predict(
        self, table: Source, future: Source | None = None, *, lab: Source | None = None
    ) -> pd.DataFrame:
        """The `horizon` steps after the table's last row; for a soft sensor, every row it can.

        Inputs known ahead come from `future`, or from last rows whose other columns are empty.
        `lab` has times and values of a soft sensor's target; each corrects the rows after it.
        """
        schema, origin_time = self.fitted.schema, self.settings.origin_time
        if future is not None and not (schema.known and schema.horizon):
            raise InputError("future values are of no use: the model has no inputs known ahead")
        tidy = as_table(table, like=schema.reading)
        device, flags, remarks = self.settings.torch_device, {}, []
        if schema.horizon:
            later = None if future is None else as_table(future, like=schema.future_reading)
            extended = extend(tidy, later, schema, origin_time)
            data, origins = Dataset(extended.table, schema, device), extended.origins
            remarks = extended.remarks
            if extended.stale.any():
                flags[f"stale:{schema.targets[0].name}"] = extended.stale
        else:
            data = Dataset(tidy, schema, device)
            origins = data.at_time_of_day(data.estimable(), origin_time)
            if not len(origins):
                raise InputError(f"the model reads {schema.window} rows; the table has too few")
        data.refuse_hopeless()
        outcome = self.outcome(data, origins, lab)
        outcome.flags.update(flags)
        frame = forecast_frame(data, origins, outcome, scored=False)
        if frame.empty:
            remarks.append("no time in the horizon ever has a reading, so there is no forecast")
        warn(data, outcome.flags, remarks)
        return frame

    def backtest(self, table: Source, *, lab: Source | None = None) -> pd.DataFrame:
        """Forecast from every origin whose horizon lies after the rows that the model has seen.

        There is a row per origin, step and target that has a reading. `score` sums it up.
        """
        schema, seen = self.fitted.schema, self.fitted.seen
        tidy = self.with_targets(table, lab)
        if self.fitted.summary.get("not_backtested"):  # too short for whole horizons
            tidy = padded(tidy, schema.horizon)
        data = Dataset(tidy, schema, self.settings.torch_device)
        origins = data.origins(seen.unseen(data), self.settings.origin_time)
        frame = pd.DataFrame()
        if len(origins):
            outcome, samples = self.outcome(data, origins, lab), None
            if lab is not None:
                samples = place_samples(as_table(lab, like=data.schema.lab_reading), data)
            frame = forecast_frame(data, origins, outcome, scored=True, samples=samples)
        if frame.empty:
            last = seen.last_time(next(iter(tidy.spans)))
            until = f" up to {last}" if last else ""
            raise InputError(
                f"nothing to back-test: the model has trained on the rows{until}, and the table "
                f"has no unseen horizon of {self.settings.horizon} with a reading of the target "
                f"and {self.fitted.schema.window} rows before it"
            )
        return frame

    def score(
        self,
        table: Source,
        *,
        reference: Mapping[str, Any] | None = None,
        lab: Source | None = None,
    ) -> dict[str, Any]:
        """`score(backtest(table))` and `describe()`, and under `drift` whether the error has grown.

        Drift is measured from `reference`, which is earlier scores; else from the validation rows.
        """
        backtest, described = self.backtest(table, lab=lab), self.describe()
        scored = {"start": str(backtest["time"].min()), "end": str(backtest["time"].max())}
        found = drift(backtest, self.fitted.schema, described, reference)
        return {**score(backtest), **described, "scored": scored, "drift": found}

    def explain(self, table: Source) -> dict[str, Any]:
        """Which inputs move the forecasts over `table`, which way and at what lag; plain JSON."""
        schema = self.fitted.schema
        data = Dataset(as_table(table, like=schema.reading), schema, self.settings.torch_device)
        origins = data.at_time_of_day(data.estimable(), self.settings.origin_time)
        origins = origins[origins + schema.horizon < data.stop[origins]]
        return find_drivers(self.fitted.model, data, origins)

    def describe(self) -> dict[str, Any]:
        """The task, the columns' roles, the split, the choices and the losses, as plain JSON."""
        schema, model = self.fitted.schema, self.fitted.model
        return {
            "model": self.settings.model,
            **{name: getattr(schema, name) for name in ("window", "horizon", "season", "max_gap")},
            "context": max(schema.context, schema.window),
            "columns": {
                role: [column.name for column in getattr(schema, role)]
                for role in ("targets", "past", "known")
            },
            "left_out": schema.left_out,
            "calendar": schema.cycles,
            **self.fitted.summary,
            "choices": model.choices,
            "history": [asdict(epoch) for epoch in model.history],
            "settings": asdict(self.settings),
        }

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model into `folder`. One that is already there stays, unless `overwrite`."""
        description, tensors = self.fitted.to_saved()
        description = {"settings": asdict(self.settings), **description}
        storage.write_model(Path(folder).expanduser(), description, tensors, overwrite)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, device: str = "cpu") -> Self:
        """Read a saved model onto `device`, wherever it was trained."""
        folder = Path(folder).expanduser()
        saved, tensors = storage.read_model(folder)
        Settings(device=device).torch_device  # noqa: B018  (a wrong device is no damage)
        try:
            migrate(saved, tensors)
            forecaster = cls(**saved["settings"] | {"device": device})
            forecaster._fitted = Fitted.from_saved(saved, tensors, forecaster.settings)
        except DAMAGE as error:
            if isinstance(error.__context__, ImportError):  # nor is a library that it lacks
                raise
            cause = f"its parts do not fit together ({' '.join(repr(error).split())[:200]})"
            raise storage.damaged(folder, cause) from error
        return forecaster

    def with_targets(self, table: Source, lab: Source | None = None) -> Table:
        """The table as it is scored: lab values stand in where a soft sensor's target is absent."""
        schema = self.fitted.schema
        tidy = as_table(table, like=schema.reading)
        if lab is not None and not schema.horizon:
            data = Dataset(tidy, schema, self.settings.torch_device)
            return with_samples(data, place_samples(as_table(lab, like=schema.lab_reading), data))
        require_columns(tidy, [column.name for column in schema.targets], "a target")
        return tidy

    def outcome(self, data: Dataset, origins: np.ndarray, lab: Source | None = None) -> Outcome:
        """The forecasts, intervals and flags from these rows of an encoded table."""
        fitted, levels = self.fitted, self.settings.intervals
        require_room(len(origins), data.schema)
        widths, bias = fitted.calibration.half_widths(data, origins), None
        if lab is not None:
            if data.schema.horizon:
                raise InputError("`lab` is for a soft sensor; this model reads its target anyway")
            samples = as_table(lab, like=data.schema.lab_reading)
            usual = fitted.summary.get("validation_rmse_by_target")
            usual = np.broadcast_to(
                usual or fitted.summary["validation_rmse"], data.actual.shape[1]
            )
            correction = Correction.of(fitted.model, data, samples, usual)
            widths, bias = correction.half_widths(widths, levels, origins), correction.bias
        scenarios = Scenarios(fitted.model, data, origins, bias)
        if data.schema.horizon and fitted.calibration.rate:
            widths = self._adapted_widths(data, origins, scenarios.forecast)
        return scenarios.outcome(levels, widths)

    def _adapted_widths(
        self, data: Dataset, origins: np.ndarray, forecast: np.ndarray
    ) -> np.ndarray:
        """The intervals follow the latest errors on rows that the model has not seen."""
        fitted, count = self.fitted, len(origins)
        unseen = data.origins(fitted.seen.unseen(data), self.settings.origin_time)
        if len(earlier := np.setdiff1d(unseen, origins)):
            most = min(_MOST_TRACKED, int(fitted.calibration.memory) * len(data.table.spans))
            earlier = np.sort(earlier[np.argsort(data.times[earlier])[-most:]])
            origins = np.concatenate([origins, earlier])
            forecast = np.concatenate([forecast, point_forecast(fitted.model, data, earlier)])
        levels = self.settings.intervals
        return fitted.calibration.adapted_half_widths(data, origins, forecast, levels)[:, :count]


def _names(names: Names) -> list[str]:
    """Columns are matched as text, so a frame whose columns are numbers works too."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        return list(dict.fromkeys(map(str, names)))
    return [] if names is None else [str(names)]
