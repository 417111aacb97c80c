"""What each part of the default forecaster is worth: the change in error without it, in percent.

    python bench/accuracy/ablate.py DATA_FOLDER [PART ...]

The test rows of the files are cut off, as by `run.py --validate`. Parts of the linear path are
taken from the `linear` model, and parts of the intervals are judged by its interval score.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from run import backtest
from tasks import GROUPS

from cwt_ext.forecast import fitting
from cwt_ext.forecast.evaluation import intervals
from cwt_ext.forecast.models import linear, network, recurrent, ridge, structural

TASKS = GROUPS["published"] | GROUPS["plant"] | GROUPS["development"]
KINDS = {
    "short": ["passengers", "petrol", *list(GROUPS["development"])[:7]],
    "panels": ["tourism", "prisoners", "arrivals"],
    "daily": ["website", "blog", "trains", "births"],
    "demand": ["british_demand", "victoria"],
    "plant": ["air_quality", "wind_farms", "debutanizer", "etth1"],
    "soft sensor": ["turbine"],
}


def rmse(result: pd.DataFrame) -> float:
    return float(np.sqrt(((result["forecast"] - result["actual"]) ** 2).mean()))


def interval_score(result: pd.DataFrame) -> float:
    """Winkler's, each level weighted by its share of misses."""
    total = 0.0
    for level in (80, 95):
        lower, upper, actual = result[f"lower_{level}"], result[f"upper_{level}"], result["actual"]
        missed_by = (actual - actual.clip(lower, upper)).abs()
        total += ((1 - level / 100) * (upper - lower) + 2 * missed_by).mean()
    return total


@dataclass(frozen=True)
class Part:
    removed: AbstractContextManager = field(default_factory=nullcontext)
    model: str = "linear"
    error: Callable[[pd.DataFrame], float] = rmse
    changes: str = ""  # "structural" or "networks", which then cannot be reused
    settings: dict[str, Any] = field(default_factory=dict)


def _nothing(*_: object) -> None:
    pass


def _zero(*_: object) -> float:
    return 0.0


def _blend(weights: Callable[[torch.Tensor], torch.Tensor]) -> Part:
    choose = recurrent.Recurrent._choose_blend

    def changed(model: recurrent.Recurrent, *arguments: Any) -> None:
        choose(model, *arguments)
        model.blend_weights.copy_(weights(model.blend_weights))

    return Part(patch.object(recurrent.Recurrent, "_choose_blend", changed), "cwtlstm")


def _of_structural(name: str, value: Any) -> Part:
    return Part(patch.object(structural, name, value), changes="structural")


def _of_intervals(owner: Any, name: str, value: Any) -> Part:
    return Part(patch.object(owner, name, value), error=interval_score)


def _of_networks(removed: AbstractContextManager | None = None, **settings: Any) -> Part:
    return Part(removed or nullcontext(), "cwtlstm", changes="networks", settings=settings)


_known_filters = network._known_filters
PARTS = {
    "structural": Part(patch.object(structural.StructuralMixture, "choose", _nothing)),
    "outliers": _of_structural("outliers", _zero),
    "likelihood": _of_structural("_RECENT_ROWS", 0),
    "moving_days": _of_structural("moving_days_autocorrelation", lambda: np.zeros((2, 1))),
    "own_window": Part(patch.object(ridge.OwnWindow, "choose", _nothing)),
    "all_columns": Part(patch.object(ridge.AllColumns, "choose", _nothing)),
    "folds": Part(patch.object(ridge, "_ENOUGH_VALIDATION_WINDOWS", 0)),
    "shrunk_share": Part(patch.object(linear, "_FEW_HORIZONS", 0)),
    "fallback": Part(patch.object(linear.Linear, "_has_fallback", False)),
    "networks": _blend(torch.zeros_like),
    "chosen_blend": _blend(lambda weights: torch.full_like(weights, 0.5 / len(weights))),
    "shrunk_blend": Part(patch.object(recurrent, "_PRIOR_ORIGINS", 0), "cwtlstm"),
    "refit": Part(patch.object(fitting, "train_further", _nothing), "cwtlstm"),
    "from_last": _of_networks(patch.object(recurrent, "_CLOSE_ENOUGH_TO_CORRECT", np.inf)),
    "known_history": _of_networks(
        patch.object(network, "_known_filters", lambda *sizes: 0 * _known_filters(*sizes))
    ),
    "ensemble": _of_networks(members=1),
    "clock": _of_networks(periods=(1,)),
    "adapting": _of_intervals(intervals, "_FASTEST_RATE", 1e-9),
    "volatility": _of_intervals(
        intervals, "_volatility", lambda data, at, _: np.ones((len(at), data.actual.shape[1]))
    ),
    "student": _of_intervals(intervals, "_ERRORS_FOR_A_QUANTILE", 0),
    "training_errors": _of_intervals(fitting, "_HORIZONS_TO_CALIBRATE", 0),
    "drift": _of_intervals(intervals.Calibration, "allowing_for_drift", lambda same, *_: same),
}


@contextmanager
def reusing(kept: dict[Any, Any], changes: str) -> Iterator[None]:
    """The structural forecasts and the trained networks, which are nearly all of a fit's work."""
    train = recurrent.train

    def trained(objective: Any, origins: Any, validation: Any, *rest: Any) -> Any:
        if (key := validation is None) not in kept:
            history = train(objective, origins, validation, *rest)
            kept[key] = history, {n: t.clone() for n, t in objective.network.state_dict().items()}
        objective.network.load_state_dict(kept[key][1])
        return kept[key][0]

    def remembered(method: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(mixture: Any, *arguments: Any) -> torch.Tensor:
            *candidates, windows, origins = arguments
            if windows.edits:
                return method(mixture, *arguments)
            read = (*candidates, *mixture.buffers(), origins, windows.history_lengths(origins))
            if (key := (method, *(each.numpy().tobytes() for each in read))) not in kept:
                kept[key] = method(mixture, *arguments)
            return kept[key].clone()

        return call

    with ExitStack() as stack:
        if changes != "networks":
            stack.enter_context(patch.object(recurrent, "train", trained))
        for name in ("forward", "_scores") * (changes != "structural"):
            method = getattr(structural.StructuralMixture, name)
            stack.enter_context(
                patch.object(structural.StructuralMixture, name, remembered(method))
            )
        yield


def changes_without(parts: list[str], task: str, folder: Path) -> dict[str, float]:
    """The logarithm of each part's ratio of errors."""
    kept: dict[Any, Any] = {}

    def run(part: Part) -> pd.DataFrame:
        with reusing(kept, part.changes), part.removed:
            return backtest(TASKS[task], folder, True, {"model": part.model} | part.settings)[0]

    whole = {model: run(Part(model=model)) for model in {PARTS[name].model for name in parts}}
    return {
        name: np.log(part.error(run(part)) / part.error(whole[part.model]))
        for name, part in PARTS.items()
        if name in parts
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    table = {}
    for kind in options.kinds:
        rows = {}
        for task in KINDS[kind]:
            rows[task] = row = changes_without(options.parts, task, options.folder)
            print(task, *(f"{n} {100 * np.expm1(x):+.1f}" for n, x in row.items()), file=sys.stderr)
        table[kind] = 100 * np.expm1(pd.DataFrame(rows).mean(axis=1))
    print(pd.DataFrame(table).to_string(float_format="{:+.1f}".format))


if __name__ == "__main__":
    main()
