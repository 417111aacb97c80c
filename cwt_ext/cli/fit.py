"""`cwt fit` and `cwt demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cwt_ext.cli.options import File, Out, Overwrite, Target, with_roles, with_settings
from cwt_ext.cli.reading import with_reading_options

Update = Annotated[
    bool, typer.Option(help="After scoring, train the saved model on the newest rows too.")
]


@with_reading_options
@with_settings
@with_roles
def fit(
    file: File,
    target: Target,
    out: Out,
    roles: dict[str, Any],
    settings: dict[str, Any],
    reading: dict[str, Any],
    update: Update = True,
    overwrite: Overwrite = False,
) -> None:
    """Train on a file, back-test on its newest rows, and save the model, scores and a report.

    If it is interrupted, the same command resumes. Under torchrun the ranks share each batch.
    """
    from cwt_ext.cli import display
    from cwt_ext.forecast import Forecaster
    from cwt_ext.forecast.pipeline import run_into, run_pipeline
    from cwt_ext.tables import as_table

    forecaster = Forecaster(**settings)
    with run_into(out, forecaster.settings.device, overwrite) as run:
        table = as_table(file, unused=roles.get("drop"), **reading)
        roles = {"target": target, **roles}
        run_pipeline(forecaster, table, roles, out, file.name, run, display, update=update)


@with_settings
def demo(
    settings: dict[str, Any], out: Out = Path("cwt-demo"), overwrite: Overwrite = False
) -> None:
    """The whole job on a simulated cement grate cooler."""
    from cwt_ext.cli import display
    from cwt_ext.forecast import Forecaster
    from cwt_ext.forecast.data import simulated
    from cwt_ext.forecast.pipeline import holds_results_of, run_into, run_pipeline
    from cwt_ext.tables import as_table

    forecaster = Forecaster(**{"horizon": 5} | settings)
    is_rerun = holds_results_of(out, simulated.SOURCE)
    with run_into(out, forecaster.settings.device, overwrite, replace_results=is_rerun) as run:
        table, roles = as_table(simulated.simulate_grate_cooler()), {"target": simulated.TARGET}
        run_pipeline(forecaster, table, roles, out, simulated.SOURCE, run, display, update=True)
