"""The reports of a comparison and of a sweep."""

from typing import Any

import pandas as pd

from cwt_ext.forecast.report import Line, Page, dot_chart, line_chart
from cwt_ext.forecast.report.charts import Chart
from cwt_ext.forecast.report.fit_report import subject, task_facts
from cwt_ext.forecast.studies.study import Entry, Study

_MOST_LINES = 6


def comparison_page(study: Study, source: str) -> Page:
    page = _opening(study, "Models", source, highlight=0)
    page.text(
        "Every model is scored on the same test points. Direction is the share of moves called "
        "right, and large changes is the RMSE on the largest tenth of them. A model is better or "
        "worse than the first only beyond a 95% interval, which counts both the seeds and the "
        "stretch of time tested. Seconds cover the search, the fit and the back-test.",
        "quiet",
    )
    page.heading("Each seed")
    titles = {"rmse": "RMSE", "large_change_rmse": "RMSE on large changes", "seconds": "Seconds"}
    page.charts(*(_dots(study, title, score, study.finished) for score, title in titles.items()))

    by_step = _means(study, "rmse_by_step")
    if len(by_step) > 1:
        page.heading("Error by step")
        others = by_step.iloc[:, 1:].mean().nsmallest(_MOST_LINES - 1).index
        steps = by_step.index.astype(int)
        lines = [Line(name, steps, by_step[name]) for name in [by_step.columns[0], *others]]
        title = "RMSE of the first model and of the best others"
        page.charts(line_chart(title, lines, x_label="steps ahead", wide=True))
    by_target = _means(study, "rmse_by_target")
    if len(by_target) > 1:
        with page.folded("RMSE of each target; the scores above pool them, each in its own units"):
            page.table(by_target.map("{:.4g}".format).reset_index(names="target"))

    curves = {entry.name: study.runs_of(entry)[0]["curve"] for entry in study.finished}
    page.heading(f"Around the largest change of {curves[study.finished[0].name]['target']}")
    page.text("The first seed's forecasts, each from the earliest origin that reaches it.", "quiet")
    page.charts(*(_curve(name, curve) for name, curve in curves.items()))
    with page.folded("What the first seed chose on validation rows"):
        page.facts({e.name: _choices(study.runs_of(e)[0]["choices"]) for e in study.finished})
    return page


def sweep_page(study: Study, source: str, best: Entry) -> Page:
    page = _opening(study, f"Settings of {best.settings.model}", source, study.finished.index(best))
    page.text(
        "One setting changes at a time. The verdict compares each validation error with the best, "
        "given the spread over seeds. RMSE, MAE and large changes are of the test rows.",
        "quiet",
    )
    titles = {"validation_rmse": "Validation RMSE", "rmse": "Test RMSE", "seconds": "Seconds"}
    for setting, rows in study.summary().groupby("setting", sort=False):
        page.heading(str(setting).replace("_", " ").capitalize())
        entries = [study.finished[position] for position in rows.index]
        page.charts(*(_dots(study, title, score, entries) for score, title in titles.items()))

    runs = study.runs()
    runs = runs[(runs[list(best.labels)] == pd.Series(best.labels)).all(axis=1)]
    if len(runs) > 1:
        page.heading("Seed")
        seeds = runs["seed"].astype(str).tolist()
        lines = [Line(titles[score], seeds, runs[score]) for score in ("validation_rmse", "rmse")]
        page.charts(line_chart(best.name, lines, x_label="seed"))
    return page


def _opening(study: Study, title: str, source: str, highlight: int) -> Page:
    page = Page(f"{title} for {subject(study.task['columns']['targets'])}", source)
    page.bullets(study.findings())
    page.table(study.table(), labels=len(study.entries[0].labels), highlight=highlight)
    seeds = f"{study.seeds} for a model that draws random numbers; ± is their standard deviation"
    page.facts(task_facts(study.task) | {"Seeds": seeds})
    return page


def _dots(study: Study, title: str, score: str, entries: list[Entry]) -> Chart:
    """Each row is named by its entry's last label."""
    groups = {
        [*entry.labels.values()][-1]: [run["scores"][score] for run in study.runs_of(entry)]
        for entry in entries
    }
    return dot_chart(title, groups)


def _means(study: Study, part: str) -> pd.DataFrame:
    """A column for each entry: the mean over seeds of one part of its runs."""
    runs = {e.name: pd.DataFrame([run[part] for run in study.runs_of(e)]) for e in study.finished}
    return pd.DataFrame({name: values.mean() for name, values in runs.items()})


def _curve(model: str, curve: dict[str, Any]) -> Chart:
    times = pd.to_datetime(curve["time"]) if isinstance(curve["time"][0], str) else curve["time"]
    actual = Line("actual", times, curve["actual"], colour="ink")
    return line_chart(model, [actual, Line(model, times, curve["forecast"], colour="blue")])


def _choices(choices: Any) -> str:
    if isinstance(choices, dict):
        return "; ".join(f"{name}: {_choices(value)}" for name, value in choices.items()) or "-"
    if isinstance(choices, list):
        return " ".join(map(_choices, choices))
    return f"{choices:.3g}" if isinstance(choices, float) else str(choices)
