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
DRIVER_NOTE = (
    "Share: how far the forecast moves when the input is swapped for its values at another time. "
    "Lag: from the reading that counts most to the time forecast. This is what the model leans "
    "on, which need not be the cause; inputs that move together can stand in for one another."
)
_MOST_DRIVERS = 12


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
        "gain": f"{1 - scores['rmse'] / simple_rmse:+.1%}" if simple_rmse else "-",
        "bias": cell(scores["bias"], SHOWN["bias"][1]),
        **{f"{level}% held": f"{held:.0%}" for level, held in scores["coverage"].items()},
    }


def leading_drivers(drivers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The largest, with the rest summed in one row."""
    if len(drivers) <= _MOST_DRIVERS:
        return drivers
    leading, rest = drivers[: _MOST_DRIVERS - 1], drivers[_MOST_DRIVERS - 1 :]
    others = {"input": f"({len(rest):,} others)", "share": sum(each["share"] for each in rest)}
    return [*leading, dict.fromkeys(rest[0]) | others]


def driver_table(target: str, drivers: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "input": driver["input"] + " (its own past)" * (driver["input"] == target),
            "share": f"{driver['share']:.0%}",
            "when it rises by 1, the forecast": ""
            if driver["input"] == target
            else _effect(driver),
            "lag": "" if driver["lag"] is None else counted(driver["lag"], "step"),
        }
        for driver in drivers
    )


def _effect(driver: Mapping[str, Any]) -> str:
    if labels := driver["labels"]:
        high, low = max(labels, key=labels.get), min(labels, key=labels.get)
        return f"is {number(labels[high] - labels[low], 3)} higher with {high!r} than with {low!r}"
    if driver["direction"] in ("up", "down"):
        verb = "rises" if driver["direction"] == "up" else "falls"
        return f"{verb} by {number(abs(driver['slope']), 3)}"
    return "may rise or fall" if driver["direction"] else ""


def score_notes(metrics: Mapping[str, Any]) -> list[str]:
    notes = [
        "Direction is the share of moves called right, and large changes the RMSE on the largest "
        f"tenth of them. A season is {counted(metrics['season'], 'step')}."
    ]
    if not metrics["horizon"]:
        notes.append(
            "Persistence and seasonal naive read the target, so no soft sensor is held to them."
        )
    if metrics["zero_actuals"]:
        notes.append(f"MAPE leaves out {metrics['zero_actuals']:,} readings of zero.")
    return notes
