"""The options that describe a forecasting task and its model. Defaults live in `Settings`."""

from pathlib import Path
from typing import Annotated

import typer

from cwt_ext.cli.groups import option, option_group

File = Annotated[Path, typer.Argument(help="CSV or other text, a workbook, or Parquet.")]
Target = Annotated[list[str], typer.Option(metavar="COL", help="Column to forecast. Repeatable.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")]
ModelFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of cwt fit.")]
Lab = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Lab values of a soft sensor's target, to correct its drift."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]


ROLES = {
    "known": option(list[str], "Task", "Input known ahead. Repeatable.", metavar="COL"),
    "drop": option(list[str], "Task", "Column to leave out. Repeatable.", metavar="COL"),
}
SETTINGS = {
    "window": option(int, "Task", "Rows that a forecast looks back on. Usually 48."),
    "horizon": option(
        int, "Task", "Steps ahead; 1 by default. 0 estimates the target from the other columns."
    ),
    "split": option(
        str, "Task", "Training and validation shares (0.7,0.1), row counts, or two dates."
    ),
    "origin_time": option(str, "Task", "Forecast only from this time of day.", metavar="HH:MM"),
    "season": option(int, "Task", "Steps in a season, for the seasonal naive forecast."),
    "max_gap": option(int, "Task", "Longest run of missing rows that training may fill."),
    "intervals": option(str, "Task", "Levels of the prediction intervals: 0.8,0.95."),
    "model": option(str, "Model", "cwtlstm by default; a wrong name lists the others."),
    "periods": option(str, "Model", "Period of each group of units: 1,2,1."),
    "dormant": option(str, "Model", "What a dormant group does: reset or hold."),
    "hidden": option(int, "Model", "Hidden units of each network."),
    "members": option(int, "Model", "Networks in the ensemble."),
    "linear": option(bool, "Model", "Start from a linear forecast.", "--linear/--no-linear"),
    "calendar": option(bool, "Model", "Use the calendar as input.", "--calendar/--no-calendar"),
    "batch_size": option(int, "Training", "Windows in a batch."),
    "lr": option(float, "Training", "Learning rate."),
    "weight_decay": option(float, "Training", "Decoupled weight decay."),
    "clip": option(float, "Training", "Largest norm of the gradient; 0 for no limit."),
    "epochs": option(int, "Training", "Most epochs."),
    "patience": option(int, "Training", "Epochs without a gain before training stops."),
    "seed": option(int, "Training", "The same seed gives the same model."),
    "device": option(str, "Training", "auto, cpu, cuda or cuda:N."),
    "precision": option(str, "Training", "float32, or bfloat16 for mixed precision on a GPU."),
}

with_roles = option_group("roles", ROLES)
with_settings = option_group("settings", SETTINGS)
