"""Forecasts as a long table: a row per origin, step and target."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.hours import is_open
from cwt_ext.forecast.data.schema import Schema
from cwt_ext.forecast.evaluation.baselines import simple_forecasts
from cwt_ext.forecast.evaluation.flags import flag_labels
from cwt_ext.forecast.evaluation.scenarios import Outcome

MOST_FORECASTS = 50_000_000


def forecast_frame(
    data: Dataset,
    origins: np.ndarray,
    outcome: Outcome,
    scored: bool,
    samples: np.ndarray | None = None,
) -> pd.DataFrame:
    """If `scored`, it has what happened and the simple forecasts, and only rows that have both."""
    schema, forecast = data.schema, outcome.forecast
    leads = np.array(schema.layout.leads)
    kept = np.ones(forecast.shape, bool)
    if scored:
        actual = data.actual[origins[:, None] + leads]
        baselines = simple_forecasts(data, origins, samples)
        _, persistence = next(baselines)
        kept = ~np.isnan(actual + persistence)
    else:
        for number, column in enumerate(schema.targets):
            kept[..., number] = is_open(data.table, column.closed)[origins[:, None] + leads]
    origin, step, target = np.nonzero(kept)
    rows = origins[origin]

    columns: dict[str, Any] = {
        "origin": data.times[rows],
        "time": data.times[rows + leads[step]],
        "step": leads[step],
        "target": _labels(target, [column.name for column in schema.targets]),
    }
    if scored:
        columns["actual"] = actual[kept]
    columns["forecast"] = forecast[kept]
    for level, (lower, upper) in outcome.intervals.items():
        columns[f"lower_{100 * level:g}"] = lower[kept]
        columns[f"upper_{100 * level:g}"] = upper[kept]
    if data.table.series is not None:
        columns["series"] = _labels(data.series[rows], list(data.table.spans))
    if scored:
        columns["persistence"] = persistence[kept]
        for name, values in baselines:
            columns[name] = np.where(np.isnan(values), persistence, values)[kept]
    columns["flags"] = flag_labels(outcome.flags, len(origins))[origin]
    return pd.DataFrame(columns, copy=False)


def require_room(origins: int, schema: Schema) -> None:
    if (count := origins * schema.layout.steps * len(schema.targets)) > MOST_FORECASTS:
        raise InputError(
            f"{count:,} forecasts (origins × steps × targets) are over the limit of "
            f"{MOST_FORECASTS:,}; use fewer test rows (`split`), `origin_time` or `resample`"
        )


def _labels(codes: np.ndarray, names: list[Any]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, dtype=_categories(tuple(names)))


@lru_cache(maxsize=16)
def _categories(names: tuple[Any, ...]) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(names))
