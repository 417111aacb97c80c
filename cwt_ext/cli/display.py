"""What the commands show in a terminal. Users' text is never read as markup."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table

from cwt_ext.cli.wording import for_terminal
from cwt_ext.forecast.report import cells
from cwt_ext.forecast.training.loop import Epoch, EpochCallback
from cwt_ext.forecast.training.ranks import launched_rank

_MOST_TARGETS_SHOWN = 8


def console(stderr: bool = False, any_rank: bool = False) -> Console:
    """Of several ranks, the first speaks for all, unless `any_rank`."""
    quiet = launched_rank()[0] > 0 and not any_rank
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, quiet=quiet)


def say(*lines: str) -> None:
    if lines:
        console().print(*map(for_terminal, lines), sep="\n", soft_wrap=True)


@contextmanager
def training_progress(title: str) -> Iterator[EpochCallback]:
    """A bar with the losses in a terminal, and a line an epoch in a log."""
    screen = console(stderr=True)
    bar = progress.Progress(
        title,
        progress.BarColumn(20),
        "{task.description}",
        progress.TimeElapsedColumn(),
        console=screen,
        disable=not screen.is_terminal,
        refresh_per_second=4,
    )
    task = bar.add_task("", total=None)

    def show(epoch: Epoch, epochs: int) -> None:
        text = f"epoch {epoch.number}/{epochs}  training loss {epoch.train_loss:.4f}"
        if epoch.validation_loss is not None:
            text += f"  validation loss {epoch.validation_loss:.4f}"
        bar.update(task, completed=epoch.number, total=epochs, description=text)
        if bar.disable:
            screen.print(f"{title}: {text}", soft_wrap=True)

    bar.start()
    try:
        yield show
        bar.update(task, total=1, completed=1)
    finally:
        if not bar.disable:
            bar.stop()


def show_results(metrics: dict[str, Any]) -> None:
    """`metrics` is what metrics.json holds."""
    test = metrics["split"]["test"]
    say(*(f"- Left out {name!r}: {why}." for name, why in metrics["left_out"].items()))
    say(
        f"Window {metrics['window']}, horizon {metrics['horizon']}, season {metrics['season']}. "
        f"Back-test from {test['start']} to {test['end']}."
    )
    _show_scores(metrics)


def show_new_scores(metrics: dict[str, Any]) -> None:
    """`metrics` is what `Forecaster.score` gives, with the source and its notes."""
    scored = metrics["scored"]
    say(f"{metrics['source']}: new rows from {scored['start']} to {scored['end']}")
    say(*(f"- {note}" for note in metrics["notes"]))
    _show_scores(metrics)
    say("", metrics["drift"]["verdict"])


def show_drivers(explanation: dict[str, Any]) -> None:
    for target, drivers in explanation["targets"].items():
        say(f"What drives the forecast of {target}:")
        show_table(cells.driver_table(target, cells.leading_drivers(drivers)), labels=4)
        say("")
    say(cells.DRIVER_NOTE)


def show_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def _show_scores(metrics: dict[str, Any]) -> None:
    targets = metrics["targets"]
    if len(targets) <= _MOST_TARGETS_SHOWN:
        for name, scores in targets.items():
            say("", f"{name}: {scores['points']:,} points scored")
            show_table(cells.score_table(metrics["model"], scores))
            say(scores["verdict"])
    if len(targets) > 1:
        say("", f"All {len(targets)} targets")
        show_table(cells.target_table(targets), labels=2)
        say(metrics["verdict"])
    if limit := metrics.get("not_backtested"):
        say(limit)
    say("", *cells.score_notes(metrics))


def show_table(rows: pd.DataFrame, labels: int = 1) -> None:
    """Cells already formatted. The first `labels` columns are text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, heading in enumerate(rows.columns):
        side: Literal["left", "right"] = "left" if place < labels else "right"
        is_short_name = not place and rows[heading].str.len().max() <= 24
        table.add_column(heading, justify=side, overflow="fold", no_wrap=is_short_name)
    for row in rows.itertuples(index=False):
        table.add_row(*map(for_terminal, row))
    console().print(table)
