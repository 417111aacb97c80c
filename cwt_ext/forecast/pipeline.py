"""What `cwt fit` does: train, back-test, write the results, bring the model up to date."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from cwt_ext.errors import InputError, counted
from cwt_ext.forecast.evaluation.scores import score
from cwt_ext.forecast.files import remove_partials, replacing
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.report import write_report
from cwt_ext.forecast.storage import DESCRIPTION
from cwt_ext.forecast.training.loop import EpochCallback
from cwt_ext.forecast.training.ranks import launched_rank
from cwt_ext.forecast.training.run import TrainingRun, exclusive, training_run
from cwt_ext.tables import Table, as_table, write_csv

METRICS, BACKTEST, REPORT = "metrics.json", "backtest.csv", "report.html"
CHECKPOINT = "checkpoint.safetensors"


class Display(Protocol):
    """How the pipeline tells the user what it does."""

    def say(self, *lines: str) -> None: ...

    def training_progress(self, title: str) -> AbstractContextManager[EpochCallback]: ...

    def show_results(self, metrics: dict[str, Any]) -> None: ...


@contextmanager
def run_into(
    out: Path, device: str, overwrite: bool, replace_results: bool = False
) -> Iterator[TrainingRun]:
    """Join the other ranks, and take up the run that was interrupted in `out` if there is one."""
    if launched_rank()[0] == 0:
        require_room_for_results(out, True)  # the lock needs a folder to lie in
    with training_run(out / CHECKPOINT, device=device, overwrite=overwrite) as run:
        may_replace = overwrite or replace_results or run.has_results
        run.ranks.on_rank_zero(lambda: require_room_for_results(out, may_replace))
        yield run


def run_pipeline(
    forecaster: Forecaster,
    table: Table,
    roles: dict[str, Any],
    out: Path,
    source: str,
    run: TrainingRun,
    display: Display,
    *,
    update: bool,
) -> None:
    notes = list(table.notes)
    display.say(f"{source}: {len(table.frame):,} rows", *(f"- {note}" for note in notes))
    with display.training_progress("Training") as progress:
        forecaster.fit(table, **roles, progress=progress, run=run)
    run.claim_results()
    # Only rank zero scores, and a back-test is too large to send to the others.
    results: list[tuple[pd.DataFrame, dict[str, Any]]] = []
    run.ranks.on_rank_zero(
        lambda: results.append(_write_results(forecaster, table, out, source, notes, display))
    )

    if update:
        with display.training_progress("Updating") as progress:
            forecaster.update(table, trial=False, progress=progress, run=run)
        run.ranks.on_rank_zero(lambda: forecaster.save(out, overwrite=True))
        display.say("After scoring, the model was brought up to date on the newest rows.")
    # Last, since it opens with the saved model's forecast.
    run.ranks.on_rank_zero(lambda: _write_report(out, forecaster, table, *results[0]))
    display.say(f"Saved the model, {METRICS}, {BACKTEST} and {REPORT} in {out}")


def update_saved(
    folder: Path, file: Path, reading: dict[str, Any], device: str, trial: bool, display: Display
) -> None:
    """What `cwt update` does. It keeps no checkpoint: an interrupted one changes nothing."""
    Forecaster.load(folder)  # so that a wrong folder is named as such, and gets no lock
    with training_run(device=device) as run, exclusive(folder / CHECKPOINT, run.ranks):
        forecaster = Forecaster.load(folder, device=device)
        table = as_table(file, like=forecaster.fitted.schema.reading, **reading)
        with display.training_progress("Updating") as progress:
            forecaster.update(table, trial=trial, progress=progress, run=run)
        run.ranks.on_rank_zero(lambda: forecaster.save(folder, overwrite=True))
    done = forecaster.describe()["last_update"]
    weights = "were trained again" if done["retrained"] else f"stay: {done['reason']}"
    display.say(f"Took in {counted(done['new_rows'], 'new row')}. The weights {weights}.")


def _write_results(
    forecaster: Forecaster,
    table: Table,
    out: Path,
    source: str,
    notes: list[str],
    display: Display,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    backtest = forecaster.backtest(table)
    metrics = {"source": source, **score(backtest), **forecaster.describe(), "notes": notes}
    display.show_results(metrics)

    for pattern in (DESCRIPTION, "weights-*.safetensors", METRICS, BACKTEST, REPORT):
        remove_partials(out, pattern)
    # Saved before the update too, so that an interruption leaves a model with its scores.
    forecaster.save(out, overwrite=True)
    with replacing(out / METRICS) as path:
        path.write_text(json.dumps(metrics, indent=1, allow_nan=False) + "\n", encoding="utf-8")
    with replacing(out / BACKTEST) as path:
        write_csv(backtest, path)
    return backtest, metrics


def _write_report(
    out: Path, forecaster: Forecaster, table: Table, backtest: pd.DataFrame, metrics: Any
) -> None:
    with replacing(out / REPORT) as path:
        write_report(path, forecaster, table, backtest, metrics)


def require_room_for_results(
    out: Path, overwrite: bool, names: tuple[str, ...] = (DESCRIPTION, METRICS, BACKTEST, REPORT)
) -> None:
    """Refuse before any training what would fail, or destroy something, after it."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {out}: {nearest} is not a writable folder")
    taken = [name for name in names if os.path.lexists(out / name)]
    if taken and not overwrite:
        raise InputError(
            f"{out} already holds {', '.join(taken)}; choose another `out`, or `overwrite=True`"
        )


def saved_metrics(out: Path, forecaster: Forecaster) -> dict[str, Any] | None:
    """The scores that `cwt fit` left in `out`, unless another model has taken its place."""
    described = forecaster.describe()
    try:
        metrics: dict[str, Any] = json.loads((out / METRICS).read_bytes())
        same = all(metrics[key] == described[key] for key in ("model", "horizon", "split"))
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return metrics if same else None


def holds_results_of(out: Path, source: str) -> bool:
    """Whether the scores in `out` are of `source`, and the model there is the one scored."""
    try:
        metrics = json.loads((out / METRICS).read_bytes())
        model = json.loads((out / DESCRIPTION).read_bytes())
        return bool(metrics["source"] == source and metrics["history"] == model["history"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
