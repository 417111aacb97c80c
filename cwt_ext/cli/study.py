"""The job behind `cwt compare` and `cwt sweep`: run, show, save."""

from pathlib import Path

from cwt_ext.cli import display
from cwt_ext.cli.wording import for_terminal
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
    display.show_table(study.table(brief=True), len(study.entries[0].labels))
    display.say(*study.findings(), f"Saved {', '.join(study.files)} in {out}")


def _show_run(title: str, run: Run) -> None:
    if "error" in run:
        outcome = f"skipped: {run['error']}"
    else:
        took = "done earlier" if run.get("reused") else f"{run['scores']['seconds']:.1f} s"
        outcome = f"validation RMSE {run['scores']['validation_rmse']:.4g}, {took}"
    display.console(stderr=True, any_rank=True).print(
        for_terminal(f"{title}: {outcome}"), soft_wrap=True
    )
