"""The job behind `cwt compare` and `cwt sweep`: run, show, save."""

from pathlib import Path

from rich import box
from rich.table import Table

from cwt_ext.cli import display
from cwt_ext.forecast.pipeline import require_room_for_results
from cwt_ext.forecast.studies.runs import Run
from cwt_ext.forecast.studies.study import Study
from cwt_ext.forecast.training.ranks import Ranks


def finish(study: Study, out: Path, source: str, overwrite: bool, ranks: Ranks) -> None:
    ranks.on_rank_zero(
        lambda: require_room_for_results(out, overwrite or study.is_saved_in(out), study.files)
    )
    study.run(out, _show_run, ranks)
    ranks.on_rank_zero(lambda: study.save(out, source, overwrite=True))
    _show_summary(study)
    display.say(*study.findings(), f"Saved {', '.join(study.files)} in {out}")


def _show_run(title: str, run: Run) -> None:
    if "error" in run:
        outcome = f"skipped: {run['error']}"
    else:
        took = "done earlier" if run.get("reused") else f"{run['scores']['seconds']:.1f} s"
        outcome = f"validation RMSE {run['scores']['validation_rmse']:.4g}, {took}"
    display.console(stderr=True, any_rank=True).print(f"{title}: {outcome}", soft_wrap=True)


def _show_summary(study: Study) -> None:
    cells = study.table(brief=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in cells.columns:
        table.add_column(heading, overflow="fold")
    for row in cells.itertuples(index=False):
        table.add_row(*row)
    display.console().print(table)
