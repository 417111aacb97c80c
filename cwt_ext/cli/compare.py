"""`cwt compare`."""

from typing import Annotated, Any

import typer

from cwt_ext.cli.groups import option_group
from cwt_ext.cli.options import SETTINGS, File, Out, Overwrite, Target, with_roles
from cwt_ext.cli.reading import with_reading_options

Seeds = Annotated[int, typer.Option(metavar="N", help="Runs of each model, counted from --seed.")]
Bare = Annotated[
    bool, typer.Option("--bare", help="No linear path, calendar or ensemble: the cell alone.")
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        "--models",
        metavar="NAME,...",
        help="Models to compare; all by default. The others are judged against the first.",
    ),
]


@with_reading_options
@option_group("settings", {name: SETTINGS[name] for name in SETTINGS if name != "model"})
@with_roles
def compare(
    file: File,
    target: Target,
    out: Out,
    roles: dict[str, Any],
    settings: dict[str, Any],
    reading: dict[str, Any],
    models: Models = None,
    seeds: Seeds = 3,
    bare: Bare = False,
    overwrite: Overwrite = False,
) -> None:
    """Score every model on the same points, and say which differences are more than noise."""
    from cwt_ext.cli.study import finish
    from cwt_ext.forecast.studies import Comparison
    from cwt_ext.forecast.training.ranks import joined
    from cwt_ext.tables import as_table

    names = [name.strip() for listed in models or [] for name in listed.split(",")]
    table = as_table(file, unused=roles.get("drop"), **reading)
    with joined(settings.get("device", "auto")) as ranks:
        study = Comparison(table, target, models=names, seeds=seeds, bare=bare, **roles, **settings)
        finish(study, out, file.name, overwrite, ranks)
