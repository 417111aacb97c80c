"""`cwt explain`: what drives a saved model's forecasts."""

from typing import Any

from cwt_ext.cli.options import AsJson, File, ModelFolder
from cwt_ext.cli.reading import with_reading_options


@with_reading_options
def explain(
    folder: ModelFolder, file: File, reading: dict[str, Any], as_json: AsJson = False
) -> None:
    """Say which inputs drive the forecast, which way and at what lag."""
    from cwt_ext.cli import display
    from cwt_ext.forecast import Forecaster
    from cwt_ext.tables import as_table

    forecaster = Forecaster.load(folder)
    drivers = forecaster.explain(as_table(file, like=forecaster.fitted.schema.reading, **reading))
    if as_json:
        display.show_json(drivers)
    else:
        display.show_drivers(drivers)
