"""`cwt update`: bring a saved model up to date."""

from typing import Annotated, Any

import typer

from cwt_ext.cli.options import File, ModelFolder
from cwt_ext.cli.reading import with_reading_options


@with_reading_options
def update(
    folder: ModelFolder,
    file: File,
    reading: dict[str, Any],
    trial: Annotated[
        bool, typer.Option(help="Refuse another unit, and new weights that do worse.")
    ] = True,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Bring a saved model up to date with a file: the whole history, or only its recent rows.

    The intervals are recalibrated. New weights are kept only if they pass a trial.
    """
    from cwt_ext.cli import display
    from cwt_ext.forecast.pipeline import update_saved

    update_saved(folder, file, reading, device, trial, display)
