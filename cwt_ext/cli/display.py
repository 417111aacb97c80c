"""What the commands show in a terminal. Users' text is never read as markup."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from cwt_ext.cli.wording import for_terminal
from cwt_ext.forecast.evaluation.scores import SHOWN, shown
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
    targets = metrics["targets"]
    if len(targets) <= _MOST_TARGETS_SHOWN:
        for name, scores in targets.items():
            _show_scores(name, metrics["model"], scores)
    if len(targets) > 1:
        _show_scores(f"All {len(targets)} targets", metrics["model"], metrics)
        if losing := [name for name, scores in targets.items() if scores["loses_to"]]:
            say(f"The model loses to a naive forecast on {', '.join(losing)}.")
    say("direction: moves called right. large changes: RMSE on the largest tenth of changes.")
    if metrics["horizon"] == 0:
        say("The naive forecasts use the target's earlier readings, which a soft sensor does not.")


def _show_scores(title: str, model: str, scores: dict[str, Any]) -> None:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading, _ in SHOWN.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in [(model, scores), *scores["baselines"].items()]:
        table.add_row(name, *shown(row).values())
    say("", f"{title}: {scores['points']:,} points scored")
    console().print(table)
    say(scores["verdict"])
    if covered := [f"{k}% held {share:.0%}" for k, share in scores["coverage"].items()]:
        say(f"Intervals: {', '.join(covered)} of the readings.")
    if scores["zero_actuals"]:
        say(f"MAPE leaves out {scores['zero_actuals']:,} readings of zero.")
