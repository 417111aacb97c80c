"""Scores of a back-test, computed from its table alone."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError

BASELINES = ("persistence", "seasonal")
SHOWN = {
    "rmse": ("RMSE", "{:.4g}"),
    "mae": ("MAE", "{:.4g}"),
    "mape": ("MAPE", "{:.3g}%"),
    "r2": ("R²", "{:.3f}"),
    "direction": ("direction", "{:.0%}"),
    "large_change_rmse": ("large changes", "{:.4g}"),
}
_LARGE_CHANGE_QUANTILE = 0.9


def score(backtest: pd.DataFrame) -> dict[str, Any]:
    """Score `Forecaster.backtest`'s table. The result is plain JSON; undefined scores are None.

    The top level pools every row. `targets` repeats it for each target, with `steps` inside.
    """
    if absent := [name for name in ("actual", "forecast", *BASELINES) if name not in backtest]:
        raise InputError(f"score takes the result of backtest, but this has no {absent[0]!r}")
    scores = _summary(backtest)
    scores["targets"] = {
        str(target): _summary(rows) | {"steps": _by_step(rows)}
        for target, rows in backtest.groupby("target", sort=False, observed=True)
    }
    return scores


def point_scores(
    backtest: pd.DataFrame, column: str = "forecast", large: np.ndarray | None = None
) -> dict[str, float | None]:
    """The errors of one column of forecasts. Moves are measured from the last reading seen.

    `large` is `large_changes(backtest)`, for a caller who has it already.
    """
    actual = backtest["actual"].to_numpy(float)
    last = backtest["persistence"].to_numpy(float)
    forecast = backtest[column].to_numpy(float)
    error, move = forecast - actual, actual - last
    nonzero, moved = actual != 0, move != 0
    large = large_changes(backtest) if large is None else large
    # Persistence calls no direction, which is not the same as always calling the wrong one.
    calls = moved if (forecast != last).any() else np.zeros_like(moved)
    variance = actual.var()
    return {
        "rmse": _rmse(error),
        "mae": _mean(np.abs(error)),
        "mape": _mean(100 * np.abs(error[nonzero] / actual[nonzero])),
        "r2": float(1 - np.mean(error**2) / variance) if np.ptp(actual) > 0 else None,
        "direction": _mean(np.sign(forecast - last)[calls] == np.sign(move)[calls]),
        "large_change_rmse": _rmse(error[large]),
    }


def shown(scores: Mapping[str, Any]) -> dict[str, str]:
    """Point scores as text, under the headings that tables give them."""
    return {
        heading: "-" if scores[name] is None else form.format(scores[name])
        for name, (heading, form) in SHOWN.items()
    }


def interval_levels(backtest: pd.DataFrame) -> list[str]:
    """The levels, in percent, that have `lower_` and `upper_` columns."""
    found = (re.fullmatch(r"lower_([\d.]+)", str(column)) for column in backtest.columns)
    return [match[1] for match in found if match]


def _summary(rows: pd.DataFrame) -> dict[str, Any]:
    large = large_changes(rows)
    model = point_scores(rows, large=large)
    baselines = {name: point_scores(rows, name, large) for name in BASELINES}
    loses_to = [name for name in BASELINES if _is_worse(model["rmse"], baselines[name]["rmse"])]
    return {
        "points": len(rows),
        "zero_actuals": int((rows["actual"] == 0).sum()),
        **model,
        "coverage": _coverage(rows),
        "baselines": baselines,
        "loses_to": loses_to,
        "verdict": _verdict(model, baselines, loses_to),
    }


def _by_step(rows: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        {
            "step": int(part["step"].iloc[0]),
            "points": len(part),
            "rmse": _rmse((part["forecast"] - part["actual"]).to_numpy()),
            "mae": _mean((part["forecast"] - part["actual"]).abs().to_numpy()),
            **{name: _rmse((part[name] - part["actual"]).to_numpy()) for name in BASELINES},
            "coverage": _coverage(part),
        }
        for _, part in rows.groupby("step")
    ]


def _coverage(rows: pd.DataFrame) -> dict[str, float]:
    return {
        level: float(rows["actual"].between(rows[f"lower_{level}"], rows[f"upper_{level}"]).mean())
        for level in interval_levels(rows)
    }


def large_changes(rows: pd.DataFrame) -> np.ndarray:
    """The largest tenth of each target's changes at each step."""
    size = (rows["actual"] - rows["persistence"]).abs()
    groups = size.groupby([rows["target"], rows["step"]], observed=True)
    threshold = groups.transform("quantile", _LARGE_CHANGE_QUANTILE)
    return ((size >= threshold) & (size > 0)).to_numpy()


def _is_worse(rmse: float | None, other: float | None) -> bool:
    # The margin is the rounding of single precision, in which models work.
    return rmse is not None and other is not None and rmse > other * (1 + 1e-4)


def _verdict(model: dict[str, Any], baselines: dict[str, Any], loses_to: list[str]) -> str:
    names = {"persistence": "persistence", "seasonal": "seasonal naive"}
    best = min(BASELINES, key=lambda name: baselines[name]["rmse"])
    ours, theirs = model["rmse"], baselines[best]["rmse"]
    if loses_to:
        winners = " and ".join(names[name] for name in loses_to)
        return f"The model loses to {winners}: RMSE {ours:.4g} against {theirs:.4g}."
    if ours >= 0.99 * theirs:
        return f"The model is no better than {names[best]}: RMSE {ours:.4g} against {theirs:.4g}."
    gain = 1 - ours / theirs
    return f"The model's RMSE is {gain:.0%} below that of {names[best]}, the better naive forecast."


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _rmse(error: np.ndarray) -> float | None:
    return float(np.sqrt(np.mean(error**2))) if len(error) else None
