"""`cwt forecast`: the next steps from a saved model."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from cwt_ext.cli.options import File, Lab, ModelFolder, Overwrite
from cwt_ext.cli.reading import for_future, for_lab, with_reading_options
from cwt_ext.cli.wording import for_terminal
from cwt_ext.errors import InputError

FLAGGED = 3


@with_reading_options
def forecast(
    folder: ModelFolder,
    file: File,
    reading: dict[str, Any],
    future: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Coming values of the inputs known ahead.")
    ] = None,
    lab: Lab = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")
    ] = None,
    overwrite: Overwrite = False,
    strict: Annotated[
        bool, typer.Option("--strict", help=f"Exit with status {FLAGGED} if any row is flagged.")
    ] = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Forecast the steps after a file's last row, with intervals, as CSV."""
    from cwt_ext.forecast import Forecaster
    from cwt_ext.forecast.files import replacing
    from cwt_ext.tables import as_table, write_csv

    if out is not None and out.exists():
        if out.is_dir():
            raise InputError(f"{out} is a folder; give --out the name of a CSV file")
        if any(out.samefile(source) for source in (file, future, lab) if source):
            raise InputError(f"{out} holds the readings; choose another --out")
        if not overwrite:
            raise InputError(f"{out} already exists; choose another --out, or add --overwrite")
    forecaster = Forecaster.load(folder, device=device)
    schema = forecaster.fitted.schema
    table = as_table(file, like=schema.reading, **reading)
    later = future and as_table(future, like=schema.future_reading, **for_future(reading))
    samples = lab and as_table(lab, like=schema.lab_reading, **for_lab(reading))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
        frame = forecaster.predict(table, later, lab=samples)
    for warning in raised:
        print(f"warning: {for_terminal(warning.message)}", file=sys.stderr)
    if out is None:
        write_csv(frame, sys.stdout)
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as path:
            write_csv(frame, path)
    if strict and (frame["flags"] != "").any():
        raise typer.Exit(FLAGGED)
