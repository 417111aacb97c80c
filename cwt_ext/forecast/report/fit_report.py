"""The report of one fit: scores, forecasts, training and the data."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import counted
from cwt_ext.forecast.evaluation.scores import interval_levels
from cwt_ext.forecast.report.cells import score_notes, score_table
from cwt_ext.forecast.report.charts import Chart, Line, line_chart
from cwt_ext.forecast.report.page import Page
from cwt_ext.tables import Table, as_table
from cwt_ext.tables.summary import autocorrelation, strongest_cycle, summarise, useful_lags

_MOST_TARGETS = 12  # with charts of their own
_MOST_SERIES = 4
_CLOSE_UP = 170  # rows
_BASELINES = {"persistence": "persistence", "seasonal": "seasonal naive"}
_ROLES = {"targets": "target", "past": "input", "known": "known ahead"}


def write_report(
    path: str | os.PathLike[str],
    table: pd.DataFrame,
    backtest: pd.DataFrame,
    metrics: Mapping[str, Any],
) -> None:
    """`table` is as `read_table` gives it; `metrics` joins `score(backtest)` and `describe()`."""
    tidy, targets = as_table(table), list(metrics["targets"])
    subject = ", ".join(targets) if len(targets) <= 3 else f"{len(targets)} targets"
    kind = "Forecast" if metrics["horizon"] else "Estimate"
    page = Page(f"{kind} of {subject}", metrics.get("source", ""))
    _add_scores(page, metrics)
    for number, target in enumerate(targets[:_MOST_TARGETS]):
        rows = backtest[backtest["target"] == target]
        if number == 0:
            page.heading("Back-test" if len(targets) == 1 else f"Back-test: {target}")
            _add_target(page, tidy, target, rows, metrics)
        else:
            with page.folded(f"Back-test: {target}"):
                _add_target(page, tidy, target, rows, metrics)
    if len(targets) > _MOST_TARGETS:
        page.text(f"Only the first {_MOST_TARGETS} targets are drawn.", "quiet")
    _add_model(page, metrics)
    _add_data(page, tidy, targets, metrics)
    page.write(path)


def task_facts(task: Mapping[str, Any]) -> dict[str, str]:
    """The window, the horizon and the split, from `Forecaster.describe()`."""
    facts = {name.capitalize(): counted(task[name], "step") for name in ("window", "horizon")}
    for name, part in task["split"].items():
        span = f", from {part['start']} to {part['end']}" if part["rows"] else ""
        facts[f"{name.capitalize()} rows"] = f"{part['rows']:,}{span}"
    return facts


def _add_scores(page: Page, metrics: Mapping[str, Any]) -> None:
    page.text(metrics["verdict"], "bad" if metrics["loses_to"] else "plain")
    page.table(score_table(metrics["model"], metrics), highlight=0)
    page.text(" ".join(score_notes(metrics)), "quiet")


def _add_target(
    page: Page, table: Table, target: str, rows: pd.DataFrame, metrics: Mapping[str, Any]
) -> None:
    scores, model = metrics["targets"][target], metrics["model"]
    if len(metrics["targets"]) > 1:
        page.text(scores["verdict"], "bad" if scores["loses_to"] else "plain")
        page.table(score_table(model, scores), highlight=0)
    drawn = [None] if table.series is None else list(rows["series"].unique()[:_MOST_SERIES])
    for series in drawn:
        part = rows if series is None else rows[rows["series"] == series]
        times = table.frame.index[table.spans[series]]
        page.charts(*_forecast_charts(part, times, "" if series is None else f"{series}: "))
    if len(table.spans) > len(drawn):
        page.text(
            f"{len(drawn)} of {len(table.spans):,} series are drawn; all are scored.", "quiet"
        )

    steps = scores["steps"]
    held = [f"the {k}% interval held {share:.1%}" for k, share in scores["coverage"].items()]
    if held:
        page.text(f"Of the test readings, {' and '.join(held)}.")
    if len(steps) > 1:
        page.charts(_error_chart(model, steps), *([_coverage_chart(steps)] if held else []))
        with page.folded("Scores by step"):
            page.table(pd.DataFrame([_step_row(step) for step in steps]), labels=0)


def _forecast_charts(rows: pd.DataFrame, times: pd.Index, prefix: str) -> list[Chart]:
    """Each time is shown with its latest forecast, and in close-up with its earliest too."""
    by_step = rows.sort_values("step", kind="stable")
    times = times[(times >= rows["time"].min()) & (times <= rows["time"].max())]
    nearest, farthest = (
        by_step.drop_duplicates("time", keep=end).set_index("time").reindex(times)
        for end in ("first", "last")
    )
    charts = [_forecast_chart(f"{prefix}All test rows", nearest)]
    if len(times) > 1.5 * _CLOSE_UP:
        charts.append(_forecast_chart(f"{prefix}The last rows", nearest.tail(_CLOSE_UP)))
    if not nearest["step"].equals(farthest["step"]):
        charts.append(_forecast_chart(f"{prefix}The last rows", farthest.tail(_CLOSE_UP)))
    return charts


def _forecast_chart(title: str, rows: pd.DataFrame) -> Chart:
    low, high = rows["step"].quantile([0.1, 0.9], interpolation="nearest").astype(int)
    if high:
        title += f", {low if low == high else f'{low} to {high}'} step{'s' * (high > 1)} ahead"
    bands = {
        f"{level}% interval": (rows[f"lower_{level}"], rows[f"upper_{level}"])
        for level in interval_levels(rows)
    }
    lines = [
        Line("actual", rows.index, rows["actual"], "ink"),
        Line("forecast", rows.index, rows["forecast"], "blue", bands=bands),
    ]
    return line_chart(title, lines, wide=True)


def _error_chart(model: str, steps: list[dict[str, Any]]) -> Chart:
    x = [step["step"] for step in steps]
    names = {"rmse": model, **_BASELINES}
    lines = [Line(name, x, [step[key] for step in steps]) for key, name in names.items()]
    return line_chart("RMSE by step", lines, x_label="steps ahead", from_zero=True)


def _coverage_chart(steps: list[dict[str, Any]]) -> Chart:
    x, levels = [step["step"] for step in steps], steps[0]["coverage"]
    lines = [Line(f"{k}% interval", x, [100 * s["coverage"][k] for s in steps]) for k in levels]
    lines += [
        Line("" if n else "aim", x, [float(level)] * len(x), "grey", dashed=True)
        for n, level in enumerate(levels)
    ]
    return line_chart("Readings inside the intervals, %", lines, x_label="steps ahead")


def _step_row(step: dict[str, Any]) -> dict[str, str]:
    return {
        "step": step["step"],
        "points": f"{step['points']:,}",
        "RMSE": _number(step["rmse"]),
        "MAE": _number(step["mae"]),
        **{f"{label} RMSE": _number(step[key]) for key, label in _BASELINES.items()},
        **{f"inside {level}%": f"{share:.1%}" for level, share in step["coverage"].items()},
    }


def _add_model(page: Page, metrics: Mapping[str, Any]) -> None:
    page.heading("Model")
    facts = {"Model": metrics["model"], **task_facts(metrics)}
    facts["Calendar cycles"] = ", ".join(metrics["calendar"]) or "none"
    facts["Validation RMSE"] = _number(metrics["validation_rmse"])
    page.facts(facts)
    if history := metrics["history"]:
        epochs = [epoch["number"] for epoch in history]
        lines = [
            Line(label, epochs, [epoch[key] for epoch in history])
            for key, label in (("train_loss", "training"), ("validation_loss", "validation"))
        ]
        page.charts(line_chart("Loss", lines, x_label="epoch"))
    with page.folded("Settings, and choices made on validation rows"):
        page.facts(_flat(metrics["settings"]) | _flat(metrics["choices"], "chosen "))


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        name = prefix + str(key).replace("_", " ")
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{name}, ")
        elif value is not None:
            flat[name] = (
                ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            )
    return flat


def _add_data(page: Page, table: Table, targets: list[str], metrics: Mapping[str, Any]) -> None:
    roles = {name: f"left out: {why}" for name, why in metrics["left_out"].items()}
    roles |= {name: role for key, role in _ROLES.items() for name in metrics["columns"][key]}
    summary = summarise(table, correlations=False)
    page.heading("Data")
    span = f", from {summary['start']} to {summary['end']}" if summary["start"] else ""
    series = f" in {len(table.spans):,} series" if table.series else ""
    page.text(f"{summary['rows']:,} rows{series} at a step of {summary['step']}{span}.")
    page.bullets(summary["notes"])

    name, rows = next(iter(table.spans.items()))
    first = table.frame[targets[0]].iloc[rows]
    title = targets[0] if name is None else f"{targets[0]} at {name}"
    page.charts(
        line_chart(f"{title}, all rows", [Line("", first.index, first, "ink")], wide=True),
        _autocorrelation_chart(table, targets[:5]),
    )
    cells = [
        {
            "column": name,
            "role": roles.get(name, ""),
            "kind": facts["kind"],
            "observed": f"{facts['observed']:,}",
            "missing": f"{1 - facts['observed'] / summary['rows']:.1%}",
            **{key: _number(facts[key]) for key in ("mean", "min", "max")},
        }
        for name, facts in summary["columns"].items()
    ]
    page.table(pd.DataFrame(cells), labels=3)


def _autocorrelation_chart(table: Table, targets: list[str]) -> Chart:
    lags, lines = useful_lags(table), []
    for target in targets:
        correlation = autocorrelation(table, target, lags)
        cycle = strongest_cycle(correlation)
        label = f"{target}, with a cycle of {cycle} steps" if cycle else target
        lines.append(Line(label, np.arange(lags + 1), correlation))
    return line_chart("Autocorrelation", lines, x_label="lag in steps", wide=True, from_zero=True)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
