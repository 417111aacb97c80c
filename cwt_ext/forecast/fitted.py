"""What a fit leaves behind."""

from dataclasses import dataclass
from typing import Any

from cwt_ext.forecast.data.cutoff import TrainingCutoff
from cwt_ext.forecast.data.schema import Schema
from cwt_ext.forecast.evaluation.intervals import Calibration
from cwt_ext.forecast.models import Model


@dataclass
class Fitted:
    schema: Schema
    model: Model
    calibration: Calibration
    seen: TrainingCutoff  # of the rows that any part has learnt from
    trained: TrainingCutoff  # of those that the weights have learnt from
    summary: dict[str, Any]  # plain JSON: the split, the error on validation rows, the last update
