"""The report of a model: what is coming, how far to trust it, and what drives it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.forecast.evaluation.verdict import Scores, has_narrow_intervals, number, outcome
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.report import cells
from cwt_ext.forecast.report.charts import Chart, Line, line_chart
from cwt_ext.forecast.report.outlook import Outlook, interval_bands, written
from cwt_ext.forecast.report.page import Page, Tone
from cwt_ext.tables import Source, Table, as_table
from cwt_ext.tables.summary import autocorrelation, cycle_of, summarise, useful_lags

_MOST_TARGETS = 12  # with charts of their own
_CLOSE_UP = 170  # rows
_ROLES = {"targets": "target", "past": "input", "known": "known ahead"}


def write_report(
    path: str | os.PathLike[str],
    forecaster: Forecaster,
    table: pd.DataFrame | Table,
    backtest: pd.DataFrame,
    metrics: Mapping[str, Any],
    lab: Source | None = None,
) -> None:
    """`table` is as `read_table` gives it; `metrics` joins `score(backtest)` and `describe()`."""
    tidy, targets = as_table(table), list(metrics["targets"])
    kind = "Forecast" if metrics["horizon"] else "Estimate"
    (end,) = written(pd.Index([tidy.frame.index.max()]))
    source = f"{metrics.get('source', 'The table')}, up to {end}. A step is {tidy.grid}."
    page = Page(f"{kind} of {subject(targets)}", source)
    tested = {name: backtest[backtest["target"] == name] for name in targets[:_MOST_TARGETS]}

    page.heading("What is coming" if metrics["horizon"] else "The latest estimates")
    outlook = Outlook.of(forecaster, tidy, lab)
    for doubt in outlook.doubts:
        page.text(f"{doubt[0].upper()}{doubt[1:].rstrip('.')}.", "bad")
    for target in _sections(page, targets):
        outlook.add_forecast(page, target, tested[target])
    if not metrics["horizon"]:
        page.text("The model may have learnt from these rows; judge it by the back-test.", "quiet")

    page.heading("How far to trust it")
    _add_verdict(page, metrics)
    for target in _sections(page, targets):
        _add_backtest(page, tidy, target, tested[target], metrics)

    page.heading("What drives it")
    _add_drivers(page, forecaster, tidy, targets)

    if tidy.series is not None:
        page.heading("The series")
        for target in _sections(page, targets):
            simple = metrics["targets"][target]["best_baseline"]
            outlook.add_series(page, target, tested[target], simple)

    page.heading("Details")
    with page.folded("The data"):
        _add_data(page, tidy, targets, metrics)
    with page.folded("The model"):
        _add_model(page, metrics)
    page.write(path)


def subject(targets: list[str]) -> str:
    return ", ".join(targets) if len(targets) <= 3 else f"{len(targets)} targets"


def task_facts(task: Mapping[str, Any]) -> dict[str, str]:
    """The window, the horizon and the split, from `Forecaster.describe()`."""
    facts = {name.capitalize(): counted(task[name], "step") for name in ("window", "horizon")}
    for name, part in task["split"].items():
        span = f", from {part['start']} to {part['end']}" if part["rows"] else ""
        facts[f"{name.capitalize()} rows"] = f"{part['rows']:,}{span}"
    return facts


def _sections(page: Page, targets: list[str]) -> Iterator[str]:
    """Of several targets, each gets a fold, and only the first is open."""
    for place, target in enumerate(targets[:_MOST_TARGETS]):
        with page.folded(target, is_open=not place) if len(targets) > 1 else nullcontext():
            yield target
    if len(targets) > _MOST_TARGETS:
        page.text(f"Only the first {_MOST_TARGETS} targets are drawn.", "quiet")


def _tone(*targets: Scores) -> Tone:
    outcomes = {outcome(scores) for scores in targets}
    if "loses" in outcomes or any(map(has_narrow_intervals, targets)):
        return "bad"
    is_proven = outcomes == {"wins"} and all(scores["significant"] for scores in targets)
    return "good" if is_proven else "neutral"


def _add_verdict(page: Page, metrics: Mapping[str, Any]) -> None:
    targets = metrics["targets"]
    page.text(metrics["verdict"], _tone(*targets.values()))
    if limit := metrics.get("not_backtested"):
        page.text(limit, "neutral")
    if drift := metrics.get("drift"):
        page.text(drift["verdict"], "bad" if drift["drifted"] else "plain")
    if len(targets) > 1:
        page.table(cells.target_table(targets), labels=2)
    scored = f"Scored on {counted(metrics['points'], 'point')} that the model had not seen."
    page.text(" ".join([scored, *cells.score_notes(metrics)]), "quiet")


def _add_backtest(
    page: Page, table: Table, target: str, rows: pd.DataFrame, metrics: Mapping[str, Any]
) -> None:
    scores, model = metrics["targets"][target], metrics["model"]
    if len(metrics["targets"]) > 1:
        page.text(scores["verdict"], _tone(scores))
    page.table(cells.score_table(model, scores), highlight=0)
    series = None
    if table.series is not None:
        series = str(rows["actual"].abs().groupby(rows["series"], observed=True).mean().idxmax())
        rows = rows[rows["series"] == series]
    times = table.frame.index[table.spans[series]]
    title = "Back-test" if series is None else f"Back-test of the largest series, {series}"
    nearest, farthest = _nearest_and_farthest(rows, times)
    page.charts(_forecast_chart(title, farthest.tail(_CLOSE_UP)))

    steps, best = scores["steps"], scores["best_baseline"]
    if len(steps) > 1:
        coverage = [_coverage_chart(steps)] if scores["coverage"] else []
        page.charts(_error_chart(model, steps, best), *coverage)
        with page.folded("Scores by step"):
            by_step = ({"step": s["step"]} | cells.against(s, s[best]) for s in steps)
            page.table(pd.DataFrame(by_step), labels=0)
    if len(nearest) > _CLOSE_UP or len(steps) > 1:
        with page.folded("The whole back-test"):
            page.charts(_forecast_chart(title, nearest))


def _add_drivers(page: Page, forecaster: Forecaster, table: Table, targets: list[str]) -> None:
    try:
        drivers = forecaster.explain(table)["targets"]
    except InputError as error:
        page.text(f"Not known: {error}.")
        return
    for target in _sections(page, targets):
        leading = cells.leading_drivers(drivers[target])
        shares = [driver["share"] for driver in leading]
        page.table(cells.driver_table(target, leading), labels=4, bars=shares)
    page.text(cells.DRIVER_NOTE, "quiet")


def _nearest_and_farthest(rows: pd.DataFrame, times: pd.Index) -> list[pd.DataFrame]:
    """For each time that was scored, its latest forecast; and its earliest."""
    by_step = rows.sort_values("step", kind="stable")
    times = times[(times >= rows["time"].min()) & (times <= rows["time"].max())]
    return [
        by_step.drop_duplicates("time", keep=end).set_index("time").reindex(times)
        for end in ("first", "last")
    ]


def _forecast_chart(title: str, rows: pd.DataFrame) -> Chart:
    low, high = rows["step"].quantile([0.1, 0.9], interpolation="nearest").astype(int)
    if high:
        title += f", {low if low == high else f'{low} to {high}'} step{'s' * (high > 1)} ahead"
    lines = [
        Line("actual", rows.index, rows["actual"], "ink"),
        Line("forecast", rows.index, rows["forecast"], "blue", bands=interval_bands(rows)),
    ]
    return line_chart(title, lines, wide=True)


def _error_chart(model: str, steps: list[dict[str, Any]], best: str) -> Chart:
    x = [step["step"] for step in steps]
    names = {"rmse": model} | {name: cells.label(name) for name in (best, "persistence")}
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


def _add_model(page: Page, metrics: Mapping[str, Any]) -> None:
    facts = {"Model": metrics["model"], **task_facts(metrics)}
    facts["Calendar cycles"] = ", ".join(metrics["calendar"]) or "none"
    facts["Validation RMSE"] = number(metrics["validation_rmse"])
    page.facts(facts)
    if history := metrics["history"]:
        epochs = [epoch["number"] for epoch in history]
        lines = [
            Line(label, epochs, [epoch[key] for epoch in history])
            for key, label in (("train_loss", "training"), ("validation_loss", "validation"))
        ]
        page.charts(line_chart("Loss", lines, x_label="epoch"))
    page.subheading("Settings, and choices made on validation rows")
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
    columns = [
        {
            "column": name,
            "role": roles.get(name, ""),
            "kind": facts["kind"],
            "observed": f"{facts['observed']:,}",
            "missing": f"{1 - facts['observed'] / summary['rows']:.1%}",
            **{key: number(facts[key]) for key in ("mean", "min", "max")},
        }
        for name, facts in summary["columns"].items()
    ]
    page.table(pd.DataFrame(columns), labels=3)


def _autocorrelation_chart(table: Table, targets: list[str]) -> Chart:
    lags, lines = useful_lags(table), []
    for target in targets:
        correlation = autocorrelation(table, target, lags)
        cycle = cycle_of(table, target)
        label = f"{target}, with a cycle of {cycle} steps" if cycle else target
        lines.append(Line(label, np.arange(lags + 1), correlation))
    return line_chart("Autocorrelation", lines, x_label="lag in steps", wide=True, from_zero=True)
