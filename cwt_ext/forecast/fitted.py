"""What a fit leaves behind, and its saved form."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwt_ext._json_types import conforms, require_types
from cwt_ext.forecast.data.cutoff import TrainingCutoff
from cwt_ext.forecast.data.schema import Schema
from cwt_ext.forecast.evaluation.intervals import Calibration
from cwt_ext.forecast.models import Model, model_class
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.state import Epoch

# What later calls read from a summary, and stand-ins for what earlier models lack.
_SUMMARY = {
    "split": dict[str, dict[str, int | str | None]],
    "training_windows": int,
    "learnt_windows": int,
    "validation_rmse": float,
    "validation_rmse_by_target": list[float | None],
    "validation_rmse_by_series": dict[str, dict[str, float]],
}
_OPTIONAL = {"learnt_windows": 0, "validation_rmse_by_target": [], "validation_rmse_by_series": {}}


@dataclass
class Fitted:
    schema: Schema
    model: Model
    calibration: Calibration
    seen: TrainingCutoff  # of the rows that any part has learnt from
    trained: TrainingCutoff  # of those that the weights have learnt from
    summary: dict[str, Any]  # plain JSON: the split, the error on validation rows, the last update

    def to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        description = {
            "schema": asdict(self.schema),
            "summary": self.summary,
            "choices": self.model.choices,
            "history": [asdict(epoch) for epoch in self.model.history],
            "seen": asdict(self.seen),
            "trained": asdict(self.trained),
        }
        tensors = {f"model.{name}": value for name, value in self.model.tensors().items()}
        for name, values in asdict(self.calibration).items():
            tensors[f"calibration.{name}"] = torch.from_numpy(values)
        return description, tensors

    @classmethod
    def from_saved(
        cls, saved: dict[str, Any], tensors: dict[str, Tensor], settings: Settings
    ) -> Self:
        """Parts that do not fit together raise here, and not in some later forecast."""

        def section(prefix: str) -> dict[str, Tensor]:
            return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

        schema = Schema.from_json(saved["schema"])
        seen, trained = (TrainingCutoff(**saved[name]) for name in ("seen", "trained"))
        history = [Epoch(**epoch) for epoch in saved["history"]]
        calibration = Calibration(**{n: t.numpy() for n, t in section("calibration.").items()})
        for part in (schema, seen, trained, *history):
            require_types(part)
        summary = _OPTIONAL | saved["summary"]
        for name, kind in _SUMMARY.items():
            _require(conforms(summary[name], kind), f"{name} has another type")
        for cutoff in (seen, trained):
            for time in {cutoff.until, *cutoff.ends.values()} - {None}:
                _require(pd.notna(pd.Timestamp(str(time))), "a cutoff is no time")
        _require_sizes(schema, calibration, settings)

        model = model_class(settings.model)(settings, schema.layout)
        model.history = history
        model.restore(section("model."), saved["choices"])
        json.dumps(model.choices, allow_nan=False)  # or it could not be saved again
        return cls(schema, model, calibration, seen, trained, dict(saved["summary"]))


def _require_sizes(schema: Schema, calibration: Calibration, settings: Settings) -> None:
    _require(schema.horizon == settings.horizon and schema.season > 0, "the task has other sizes")
    for column in schema.targets + schema.past + schema.known:
        if not column.categories:
            whole = len(column.centre) == len(column.scale) == len(schema.series)
            _require(whole and min(column.scale) > 0, f"{column.name!r} lacks a scale")
    targets = len(schema.targets)
    widths = (len(settings.intervals), schema.layout.steps, targets)
    shapes = [widths, (targets,), (), (targets,), ()]
    for values, shape in zip(vars(calibration).values(), shapes, strict=True):
        _require(values.shape == shape and np.isfinite(values).all(), "the intervals are unusable")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
