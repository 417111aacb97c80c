"""Scores as tables of text, for the terminal and for pages alike."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from cwt_ext.errors import counted
from cwt_ext.forecast.evaluation.baselines import BASELINES
from cwt_ext.forecast.evaluation.verdict import Scores, number

SHOWN = {
    "rmse": ("RMSE", "{:.4g}"),
    "mae": ("MAE", "{:.4g}"),
    "bias": ("bias", "{:+.3g}"),
    "mape": ("MAPE", "{:.3g}%"),
    "r2": ("R²", "{:.3f}"),
    "direction": ("direction", "{:.0%}"),
    "large_change_rmse": ("large changes", "{:.4g}"),
}


def cell(value: float | None, form: str = "{:.4g}") -> str:
    if value is None or pd.isna(value):
        return "-"
    text = form.format(value)
    return number(value, 3) if "g}" in form and "e+" in text else text


def label(baseline: str) -> str:
    return BASELINES[baseline].removeprefix("the ")


def score_table(model: str, scores: Scores) -> pd.DataFrame:
    """One target's scores: the model's, then those of the simple forecasts, best first."""
    baselines = sorted(scores["baselines"].items(), key=lambda item: item[1]["rmse"])
    rows = [(model, scores), *((label(name), row) for name, row in baselines)]
    return pd.DataFrame(
        {"": name} | {heading: cell(row[key], form) for key, (heading, form) in SHOWN.items()}
        for name, row in rows
    )


def target_table(targets: Mapping[str, Scores]) -> pd.DataFrame:
    return pd.DataFrame(
        {"target": name, "best simple": label(best := scores["best_baseline"])}
        | against(scores, scores["baselines"][best]["rmse"])
        for name, scores in targets.items()
    )


def against(scores: Scores, simple_rmse: float) -> dict[str, str]:
    """The cells of one target, series or step, beside the RMSE of a simple forecast."""
    return {
        "RMSE": cell(scores["rmse"]),
        "simple RMSE": cell(simple_rmse),
        "gain": f"{1 - scores['rmse'] / simple_rmse:+.0%}" if simple_rmse else "-",
        "bias": cell(scores["bias"], SHOWN["bias"][1]),
        **{f"{level}% held": f"{held:.0%}" for level, held in scores["coverage"].items()},
    }


def score_notes(metrics: Mapping[str, Any]) -> list[str]:
    notes = [
        "Direction is the share of moves called right, and large changes the RMSE on the largest "
        f"tenth of them. A season is {counted(metrics['season'], 'step')}."
    ]
    if not metrics["horizon"]:
        notes.append(
            "A soft sensor is judged against the mean: the other simple forecasts read the target."
        )
    if metrics["zero_actuals"]:
        notes.append(f"MAPE leaves out {metrics['zero_actuals']:,} readings of zero.")
    return notes
