"""The group that the commands join."""

import typer

app = typer.Typer(
    help="Forecast a logger's readings with the Clockwork Triggered LSTM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
