"""`cwt attention`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cwt_ext.cli.options import File, Out, Overwrite
from cwt_ext.cli.reading import with_reading_options

WEIGHTS, PLOT = "attention.csv", "attention.png"


@with_reading_options
def attention(
    model: Annotated[Path, typer.Argument(help="Folder of a tpa-bilstm or tpa-cwtlstm model.")],
    file: File,
    out: Out,
    reading: dict[str, Any],
    last: Annotated[int, typer.Option(help="How many of the newest origins.")] = 500,
    member: Annotated[int, typer.Option(help="Which network of the ensemble.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write a model's attention weights as a table and a heat map."""
    from cwt_ext.cli.display import say
    from cwt_ext.forecast import Forecaster
    from cwt_ext.forecast.files import replacing
    from cwt_ext.forecast.pipeline import require_room_for_results
    from cwt_ext.forecast.studies import attention_weights, plot_attention
    from cwt_ext.tables import as_table, write_csv

    require_room_for_results(out, overwrite, (WEIGHTS, PLOT))
    forecaster = Forecaster.load(model)
    table = as_table(file, like=forecaster.fitted.schema.reading, **reading)
    weights = attention_weights(forecaster, table, last=last, member=member)
    out.mkdir(parents=True, exist_ok=True)
    with replacing(out / WEIGHTS) as path:
        write_csv(weights.reset_index(), path)
    with replacing(out / PLOT) as path:
        plot_attention(weights).savefig(path)
    say(f"Saved {WEIGHTS} and {PLOT} in {out}")
