"""Whether a model's error on new rows has grown beyond what it was."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, quoted
from cwt_ext.forecast.data.schema import Schema
from cwt_ext.forecast.evaluation.verdict import number

_LEAST_ERROR = 1e-30  # keeps the ratio to a perfect reference finite

Usual = tuple[float, Mapping[str, float]]  # a target's RMSE: pooled, and by series


def drift(
    backtest: pd.DataFrame,
    schema: Schema,
    described: Mapping[str, Any],
    reference: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Compare each target's RMSE with that in `reference`, or else on the validation rows."""
    source = "the back-test" if reference else "the validation rows"
    usual = _from_reference(reference) if reference else _from_validation(described)
    targets = {}
    for column in schema.targets:
        if column.name in usual:
            rows = backtest[backtest["target"] == column.name]
            scales = dict(zip(map(str, schema.series), column.scale, strict=True))
            errors = _usual_by_row(rows, usual[column.name], scales)
            if (known := ~np.isnan(errors)).any():
                targets[column.name] = _target_drift(rows[known], errors[known])
    sentences = [_sentence(name, t, source) for name, t in targets.items() if t["drifted"]]
    if not targets:
        return {"drifted": None, "verdict": "There is no earlier error to compare.", "targets": {}}
    verdict = " ".join(sentences) or f"The error has not drifted from that on {source}."
    return {"drifted": bool(sentences), "verdict": verdict, "targets": targets}


def _limit(origins: Any, series: int = 1) -> Any:
    """The multiple of the usual RMSE that counts as drift.

    Short stretches vary more by chance, and so does the worst of many series.
    """
    return 1.5 + 2 * (1 + math.log(series)) / origins**0.5


def _from_reference(reference: Mapping[str, Any]) -> dict[str, Usual]:
    try:
        return {
            name: (float(scores["rmse"]), dict(scores.get("rmse_by_series", {})))
            for name, scores in reference["targets"].items()
        }
    except (LookupError, TypeError, AttributeError):
        raise InputError("the reference must be a result of score, as in metrics.json") from None


def _from_validation(described: Mapping[str, Any]) -> dict[str, Usual]:
    """A model of format 1 has only the pooled error, which says nothing of one target of many."""
    targets = described["columns"]["targets"]
    errors = described.get("validation_rmse_by_target", [described["validation_rmse"]])
    known = zip(targets, errors, strict=True) if len(errors) == len(targets) else ()
    series = described.get("validation_rmse_by_series", {})
    return {name: (error, series.get(name, {})) for name, error in known if error is not None}


def _usual_by_row(rows: pd.DataFrame, usual: Usual, scales: Mapping[str, float]) -> np.ndarray:
    """Each series has its own usual error, or the largest would decide alone. NaN for a new one."""
    pooled, by_series = usual
    if "series" not in rows:
        return np.full(len(rows), pooled)
    scale = pd.Series(scales)
    own = pd.Series(by_series, dtype=float).reindex(scale.index) / scale
    typical = own[own > 0].median() if (own > 0).any() else pooled / np.sqrt((scale**2).mean())
    # A series' few earlier errors may have been small by luck, as when nothing was sold.
    errors = own.fillna(typical).clip(lower=typical / 2) * scale
    codes, names = pd.factorize(rows["series"])
    return errors.reindex(names.astype(str)).to_numpy()[codes]


def _target_drift(rows: pd.DataFrame, usual: np.ndarray) -> dict[str, Any]:
    """All the rows, or their latest quarter if only that has drifted: old rows dilute a change."""
    origin, origins = pd.factorize(rows["origin"], sort=True)
    squares = np.square((rows["forecast"] - rows["actual"]).to_numpy())
    relative = squares / np.square(usual.clip(_LEAST_ERROR))

    def since(first: int) -> dict[str, Any]:
        late, limit = origin >= first, _limit(len(origins) - first)
        ratio, before = (float(np.sqrt(each[late].mean())) for each in (relative, usual**2))
        found = {
            "drifted": ratio > limit,
            "ratio": ratio,
            "rmse": float(np.sqrt(squares[late].mean())),
            "usual_rmse": before if np.ptp(usual) else float(usual[0]),
            "limit": limit,
            "since": str(origins[first]),
        }
        if "series" in rows:
            series = rows["series"].array[late]
            ratios = _drifted_series(relative[late], origin[late], series, ratio > limit)
            found |= {"drifted": bool(ratios), "series": [*ratios], "series_ratios": ratios}
        return found

    whole, latest = since(0), since(3 * len(origins) // 4)
    return latest if latest["drifted"] and not whole["drifted"] else whole


def _drifted_series(
    squares: np.ndarray, origin: np.ndarray, series: Any, in_sum: bool
) -> dict[str, float]:
    """Each one's RMSE over its usual, worst first. `in_sum`: the pooled error has drifted.

    Alone, a series is judged by its mean error: among many, a spike would always decide some RMSE.
    """
    errors = pd.DataFrame({"square": squares, "size": np.sqrt(squares), "origin": origin})
    groups = errors.groupby(series, observed=True)
    ratios = groups["square"].mean() ** 0.5
    drifted = groups["size"].mean() > _limit(groups["origin"].nunique(), len(ratios))
    if in_sum:
        drifted |= ratios > _limit(np.ptp(origin) + 1)
    return {str(name): r for name, r in ratios[drifted].sort_values(ascending=False).items()}


def _sentence(target: str, found: Mapping[str, Any], source: str) -> str:
    if "series" in found:
        largest = number(max(found["series_ratios"].values()), 3)
        return (
            f"The error of {target!r} has drifted in {quoted(found['series'])}: since "
            f"{found['since']}, the RMSE is up to {largest} times that on {source}."
        )
    return (
        f"The error of {target!r} has drifted: RMSE {number(found['rmse'])} since "
        f"{found['since']}, against {number(found['usual_rmse'])} on {source}."
    )
