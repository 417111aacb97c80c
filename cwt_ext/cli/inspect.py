"""`cwt inspect`: how a file was read."""

import json
from typing import Any

from cwt_ext.cli.options import AsJson, File
from cwt_ext.cli.reading import with_reading_options
from cwt_ext.cli.wording import for_terminal


@with_reading_options
def inspect(file: File, reading: dict[str, Any], as_json: AsJson = False) -> None:
    """Show how a file is read: its times, columns, gaps, repairs and autocorrelation."""
    from cwt_ext.tables import as_table
    from cwt_ext.tables.summary import summarise

    summary = summarise(as_table(file, **reading))
    if as_json:
        summary["notes"] = [*map(for_terminal, summary["notes"])]
        print(json.dumps(summary, indent=2, allow_nan=False))
    else:
        _show(summary)


def _show(summary: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, emoji=False)
    span = f", from {summary['start']} to {summary['end']}" if summary["start"] else ""
    console.print(f"{summary['rows']:,} rows, step: {summary['step']}{span}", soft_wrap=True)

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("column", overflow="fold")
    table.add_column("kind")
    for heading in ("observed", "mean", "min", "max", "lag 1", "cycle"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, column in summary["columns"].items():
        lag_one = column["autocorrelation"].get("1")
        table.add_row(
            for_terminal(name),
            column["kind"],
            f"{column['observed']:,}",
            *(
                "" if column[key] is None else f"{column[key]:.5g}"
                for key in ("mean", "min", "max")
            ),
            "" if lag_one is None else f"{lag_one:.2f}",
            str(column["cycle"] or ""),
        )
    console.print(table)
    console.print("lag 1: autocorrelation at one step. cycle: the lag of its highest later peak.")
    for note in summary["notes"]:
        console.print(for_terminal(f"- {note}"), soft_wrap=True)
