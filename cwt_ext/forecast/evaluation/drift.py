"""Whether a model's error on new rows has grown beyond what it was."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.evaluation.verdict import number


def drift(
    backtest: pd.DataFrame, described: Mapping[str, Any], reference: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Compare each target's RMSE with that in `reference`, or else on the validation rows."""
    source = "the back-test" if reference else "the validation rows"
    usual = _reference_rmse(reference) if reference else _validation_rmse(described)
    targets = {
        str(target): _target_drift(rows, usual[str(target)])
        for target, rows in backtest.groupby("target", sort=False, observed=True)
        if str(target) in usual
    }
    sentences = [
        f"The error of {name!r} has drifted: RMSE {number(found['rmse'])} since {found['since']}, "
        f"against {number(found['usual_rmse'])} on {source}."
        for name, found in targets.items()
        if found["drifted"]
    ]
    if not targets:
        return {"drifted": None, "verdict": "There is no earlier error to compare.", "targets": {}}
    verdict = " ".join(sentences) or f"The error has not drifted from that on {source}."
    return {"drifted": bool(sentences), "verdict": verdict, "targets": targets}


def _limit(origins: int) -> float:
    """The multiple of the usual RMSE that counts as drift. Short stretches vary more by chance."""
    return 1.5 + 2 / math.sqrt(origins)


def _reference_rmse(reference: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {name: float(scores["rmse"]) for name, scores in reference["targets"].items()}
    except (LookupError, TypeError, AttributeError):
        raise InputError("the reference must be a result of score, as in metrics.json") from None


def _validation_rmse(described: Mapping[str, Any]) -> dict[str, float]:
    """A model of format 1 has only the pooled error, which says nothing of one target of many."""
    targets = described["columns"]["targets"]
    errors = described.get("validation_rmse_by_target", [described["validation_rmse"]])
    known = zip(targets, errors, strict=True) if len(errors) == len(targets) else ()
    return {target: error for target, error in known if error is not None}


def _target_drift(rows: pd.DataFrame, usual: float) -> dict[str, Any]:
    """All the rows, or their latest quarter if only that has drifted: old rows dilute a change."""
    origin, origins = pd.factorize(rows["origin"], sort=True)
    squares = np.square((rows["forecast"] - rows["actual"]).to_numpy())

    def since(first: int) -> dict[str, Any]:
        rmse = float(np.sqrt(squares[origin >= first].mean()))
        limit = usual * _limit(len(origins) - first)
        found = {"rmse": rmse, "usual_rmse": usual, "limit": limit, "since": str(origins[first])}
        return {"drifted": rmse > limit, **found}

    whole, latest = since(0), since(3 * len(origins) // 4)
    return latest if latest["drifted"] and not whole["drifted"] else whole
