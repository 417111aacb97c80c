"""What the commands show in a terminal. Users' text is never read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table

from cwt_ext.cli.wording import for_terminal
from cwt_ext.forecast.report.cells import score_notes, score_table, target_table
from cwt_ext.forecast.training.loop import Epoch, EpochCallback
from cwt_ext.forecast.training.ranks import launched_rank

_MOST_TARGETS_SHOWN = 8


def console(stderr: bool = False, any_rank: bool = False) -> Console:
    """Of several ranks, the first speaks for all, unless `any_rank`."""
    quiet = launched_rank()[0] > 0 and not any_rank
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, quiet=quiet)


def say(*lines: str) -> None:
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
    show_scores(metrics)


def show_scores(metrics: dict[str, Any]) -> None:
    targets = metrics["targets"]
    if len(targets) <= _MOST_TARGETS_SHOWN:
        for name, scores in targets.items():
            say("", f"{name}: {scores['points']:,} points scored")
            show_table(score_table(metrics["model"], scores))
            say(scores["verdict"])
    if len(targets) > 1:
        say("", f"All {len(targets)} targets")
        show_table(target_table(targets))
        say(metrics["verdict"])
    say("", *score_notes(metrics))


def show_table(cells: pd.DataFrame, labels: int = 1) -> None:
    """Cells already formatted. The first `labels` columns are text, and the rest numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for place, heading in enumerate(cells.columns):
        table.add_column(heading, justify="left" if place < labels else "right", overflow="fold")
    for row in cells.itertuples(index=False):
        table.add_row(*map(for_terminal, row))
    console().print(table)
