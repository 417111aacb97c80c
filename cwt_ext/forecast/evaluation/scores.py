"""Scores of a back-test, computed from its table alone."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.evaluation.baselines import BASELINES, fair_baselines
from cwt_ext.forecast.evaluation.noise import block_errors, ratio, time_blocks
from cwt_ext.forecast.evaluation.verdict import pooled_verdict, target_verdict

_LARGE_CHANGE_QUANTILE = 0.9
_ROUNDING = 1e-4  # of single precision, in which models work


def score(backtest: pd.DataFrame) -> dict[str, Any]:
    """Score `Forecaster.backtest`'s table. The result is plain JSON; undefined scores are None.

    The top level pools the errors of every row, but judges each target by itself. `targets` has
    the same scores for each, with `steps` inside.
    """
    needed = ("target", "step", "actual", "forecast", "persistence")
    if absent := [name for name in needed if name not in backtest]:
        raise InputError(f"score takes the result of backtest, but this has no {absent[0]!r}")
    if backtest.empty:
        raise InputError("score takes the result of backtest, but this has no rows")
    large = large_changes(backtest)
    places = backtest.groupby("target", sort=False, observed=True).indices
    targets = {
        str(target): _target_scores(backtest.iloc[rows], large[rows])
        for target, rows in sorted(places.items(), key=lambda item: item[1][0])
    }
    if len(targets) == 1:
        (only,) = targets.values()
        pooled = {name: value for name, value in only.items() if name != "steps"}
    else:
        pooled = _errors(backtest, large) | _judged_together(targets)
    losing = [name for name, scores in targets.items() if scores["loses_to"]]
    return pooled | {"losing_targets": losing, "targets": targets}


class PointScores:
    """Scores any column of a back-test. Moves are measured from the last reading seen."""

    def __init__(self, backtest: pd.DataFrame, large: np.ndarray) -> None:
        self._backtest, self._large = backtest, np.flatnonzero(large)
        self._actual = actual = backtest["actual"].to_numpy(float)
        self._last = backtest["persistence"].to_numpy(float)
        self._moves = np.sign(actual - self._last)
        self._percent = np.divide(100, np.abs(actual), np.zeros(len(actual)), where=actual != 0)
        self._variance = actual.var() if np.ptp(actual) > 0 else 0

    def of(self, column: str) -> dict[str, float | None]:
        forecast = self._backtest[column].to_numpy(float)
        error, called = forecast - self._actual, np.sign(forecast - self._last)
        size, mean_square = np.abs(error), error @ error / len(error)
        # Persistence calls no direction, which is not the same as always calling the wrong one.
        moves = np.count_nonzero(self._moves) if called.any() else 0
        large = error[self._large]
        return {
            "rmse": float(mean_square**0.5),
            "mae": float(size.mean()),
            "bias": float(error.mean()),
            "mape": _share(size @ self._percent, np.count_nonzero(self._percent)),
            "r2": float(1 - mean_square / self._variance) if self._variance else None,
            "direction": _share(np.count_nonzero(called * self._moves > 0), moves),
            "large_change_rmse": float(np.mean(large**2) ** 0.5) if len(large) else None,
        }


def large_changes(rows: pd.DataFrame) -> np.ndarray:
    """The largest tenth of each target's changes at each step."""
    size = (rows["actual"] - rows["persistence"]).abs()
    groups = size.groupby([rows["target"], rows["step"]], observed=True)
    threshold = groups.transform("quantile", _LARGE_CHANGE_QUANTILE)
    return ((size >= threshold) & (size > 0)).to_numpy()


def scores_by(column: str, rows: pd.DataFrame, baselines: list[str]) -> list[dict[str, Any]]:
    """The main scores for each step or series, with each baseline's RMSE under its name."""
    group, names = pd.factorize(rows[column], sort=True)
    points = np.bincount(group)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values) / points

    actual = rows["actual"].to_numpy(float)
    error = rows["forecast"].to_numpy(float) - actual
    scores = {column: names, "points": points, "rmse": np.sqrt(means(error**2))}
    scores |= {"mae": means(np.abs(error)), "bias": means(error)}
    scores |= {name: np.sqrt(means((rows[name].to_numpy() - actual) ** 2)) for name in baselines}
    held = {level: means(inside).tolist() for level, inside in _inside(rows).items()}
    return [
        dict(zip(scores, values, strict=True)) | {"coverage": {k: held[k][place] for k in held}}
        for place, values in enumerate(zip(*(v.tolist() for v in scores.values()), strict=True))
    ]


def interval_levels(backtest: pd.DataFrame) -> list[str]:
    """The levels, in percent, that have `lower_` and `upper_` columns."""
    found = (re.fullmatch(r"lower_([\d.]+)", str(column)) for column in backtest.columns)
    return [match[1] for match in found if match]


def _errors(rows: pd.DataFrame, large: np.ndarray) -> dict[str, Any]:
    points = PointScores(rows, large)
    return {
        "points": len(rows),
        "zero_actuals": int((rows["actual"] == 0).sum()),
        **points.of("forecast"),
        "coverage": {level: float(inside.mean()) for level, inside in _inside(rows).items()},
        "baselines": {name: points.of(name) for name in BASELINES if name in rows},
    }


def _target_scores(rows: pd.DataFrame, large: np.ndarray) -> dict[str, Any]:
    scores = _errors(rows, large)
    rivals = {name: scores["baselines"][name]["rmse"] for name in fair_baselines(rows)}
    best = min(rivals, key=rivals.__getitem__)
    series = scores_by("series", rows, [best]) if "series" in rows else []
    scores |= {
        "best_baseline": best,
        "skill": 1 - scores["rmse"] / rivals[best] if rivals[best] else None,
        "significant": _is_significant(rows, best),
        "loses_to": [name for name in rivals if _is_worse(scores["rmse"], rivals[name])],
        "losing_series": [str(s["series"]) for s in series if _is_worse(s["rmse"], s[best])],
    }
    if series:
        scores["rmse_by_series"] = {str(s["series"]): s["rmse"] for s in series}
    steps = scores_by("step", rows, list(scores["baselines"]))
    verdict = target_verdict(scores, len(series), is_soft_sensor=not rows["step"].any())
    return scores | {"verdict": verdict, "steps": steps}


def _judged_together(targets: dict[str, Any]) -> dict[str, Any]:
    """Pooled errors are those of the target with the largest unit, so they decide nothing."""

    def in_any(key: str) -> list[str]:
        return list(dict.fromkeys(name for scores in targets.values() for name in scores[key]))

    skills = [scores["skill"] for scores in targets.values() if scores["skill"] is not None]
    return {
        "skill": float(np.mean(skills)) if skills else None,
        "loses_to": in_any("loses_to"),
        "losing_series": in_any("losing_series"),
        "verdict": pooled_verdict(targets),
    }


def _is_significant(rows: pd.DataFrame, baseline: str) -> bool | None:
    """Whether the gap to the baseline is more than the luck of the test period; None if unknown."""
    if "origin" not in rows or "time" not in rows:
        return None
    block = time_blocks(rows)
    own, other = (block_errors(block, rows[n] - rows["actual"]) for n in ("forecast", baseline))
    return {"cannot tell": None, "within noise": False}.get(ratio([own], [other]).verdict, True)


def _inside(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    return {
        level: rows["actual"].between(rows[f"lower_{level}"], rows[f"upper_{level}"]).to_numpy()
        for level in interval_levels(rows)
    }


def _is_worse(rmse: float, other: float) -> bool:
    return rmse > other * (1 + _ROUNDING)


def _share(part: float | np.integer, whole: int | np.integer) -> float | None:
    return float(part / whole) if whole else None
