"""`cwt score`: how a saved model does on rows that it has not seen."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cwt_ext.cli.forecast import FLAGGED
from cwt_ext.cli.options import AsJson, File, Lab, ModelFolder, Overwrite
from cwt_ext.cli.reading import for_lab, with_reading_options
from cwt_ext.errors import InputError


@with_reading_options
def score(
    folder: ModelFolder,
    file: File,
    reading: dict[str, Any],
    lab: Lab = None,
    as_json: AsJson = False,
    strict: Annotated[
        bool, typer.Option("--strict", help=f"Exit with status {FLAGGED} if the error has drifted.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report, as HTML.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score the rows that a model has not seen, and say whether its error has drifted."""
    from cwt_ext.cli import display
    from cwt_ext.forecast import Forecaster
    from cwt_ext.forecast.files import replacing
    from cwt_ext.forecast.pipeline import require_room_for_results, saved_metrics
    from cwt_ext.forecast.report import write_report
    from cwt_ext.tables import as_table

    if report is not None:
        if report.suffix.lower() not in (".html", ".htm"):  # so it is never the readings or model
            raise InputError("a report is a page; give --report a name ending in .html")
        if report.exists() and not overwrite:
            raise InputError(f"{report} already exists; choose another name, or add --overwrite")
        require_room_for_results(report.parent, overwrite, ())
    forecaster = Forecaster.load(folder)
    schema = forecaster.fitted.schema
    table = as_table(file, like=schema.reading, **reading)
    samples = lab and as_table(lab, like=schema.lab_reading, **for_lab(reading))
    scores = forecaster.score(table, reference=saved_metrics(folder, forecaster), lab=samples)
    metrics = {"source": file.name, **scores, "notes": list(table.notes)}
    if as_json:
        display.show_json(metrics)
    else:
        display.show_new_scores(metrics)
    if report is not None:
        report.parent.mkdir(parents=True, exist_ok=True)
        table = forecaster.with_targets(table, samples)
        backtest = forecaster.backtest(table, lab=samples)
        with replacing(report) as path:
            write_report(path, forecaster, table, backtest, metrics, samples)
    if strict and metrics["drift"]["drifted"]:
        raise typer.Exit(FLAGGED)
