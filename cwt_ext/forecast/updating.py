"""Bringing a fitted model up to date without making it worse.

The intervals always take in the new errors. The weights are trained again only once enough rows
have gathered, since training on the same history day after day would overfit it, and only if a
trial on the older new rows does well on the newest ones.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd

from cwt_ext.forecast.data.cutoff import reached
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.leaps import leapt_rows
from cwt_ext.forecast.evaluation.scenarios import point_forecast
from cwt_ext.forecast.fitted import Fitted
from cwt_ext.forecast.fitting import train_further
from cwt_ext.forecast.models import Model
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import EpochCallback
from cwt_ext.forecast.training.ranks import Ranks
from cwt_ext.forecast.training.run import TrainingRun

_GATHERED = 0.05  # new windows, as a share of those learnt from
_WHOLE = 0.8  # a table with fewer of those windows is only the recent rows
_FEWEST_WINDOWS = 8
_BLOCKS = 6
_NEW_REGIME = 0.5  # recent rows alone must cut the squared error to this share
_TOLERATED = 1.02
_REMEDY = (
    "The model is unchanged. After a drift, give the whole history. If the change is real, "
    "update again later, pass `trial=False`, or fit again."
)

Train = Callable[[Model, np.ndarray], None]


def updated(
    fitted: Fitted,
    data: Dataset,
    settings: Settings,
    trial: bool,
    progress: EpochCallback | None,
    run: TrainingRun,
) -> Fitted:
    """`fitted` is left as it is. `data` has a copy of its schema."""

    def train(model: Model, origins: np.ndarray) -> None:
        train_further(model, data, origins, progress, run)

    taken = reached(data)
    unseen, untrained = (
        replace(cutoff, test_rows=None).unseen(data) for cutoff in (fitted.seen, fitted.trained)
    )
    result = replace(fitted, seen=fitted.seen.advanced(data, taken), summary=dict(fitted.summary))

    learnt = fitted.summary.get("learnt_windows", fitted.summary["training_windows"])
    usable = taken & ~_leapt(data, ~untrained, learnt) if trial else taken
    fresh = data.origins(untrained & usable, settings.origin_time)
    if len(news := fresh[unseen[fresh + settings.horizon]]):
        forecast = point_forecast(fitted.model, data, news)
        result.calibration = fitted.calibration.updated(data, news, forecast, settings.intervals)

    origins = data.learnable(usable, settings.origin_time)
    is_whole = len(origins) >= _WHOLE * learnt
    reason = None
    if len(origins) < min(_FEWEST_WINDOWS, max(1, learnt)) or (
        trial and untrained[origins + settings.horizon].sum() < _GATHERED * learnt
    ):
        reason = "too few new rows have gathered"
    elif trial:
        reason = _objection(fitted.model, data, origins, fresh, is_whole, train, run.ranks)
    if reason is None:
        result.model, result.schema = deepcopy(fitted.model), data.schema
        train(result.model, origins)
        data.measure(usable)
        result.trained = fitted.trained.advanced(data, taken)
        result.summary["learnt_windows"] = max(learnt, len(origins))
    result.summary["updated"] = True
    result.summary["last_update"] = {
        "new_rows": int((unseen & taken).sum()),
        "retrained": reason is None,
        "reason": reason,
    }
    return result


def _leapt(data: Dataset, learnt: np.ndarray, learnt_windows: int) -> np.ndarray:
    """The trial cannot see another unit, since it judges by the same rows."""
    schema, leapt = data.schema, np.zeros(len(learnt), bool)
    sudden = max(1, int(_GATHERED * learnt_windows / len(schema.series)))  # between two trainings
    for column in schema.targets + schema.past + schema.known:
        if not column.categories:
            rows = leapt_rows(data, column, data.trace(column).readings, _REMEDY, learnt, sudden)
            leapt |= rows & (column in schema.targets)  # the input check sees to the others
    return leapt


def _objection(
    model: Model,
    data: Dataset,
    origins: np.ndarray,
    fresh: np.ndarray,
    is_whole: bool,
    train: Train,
    ranks: Ranks,
) -> str | None:
    """Why the weights should stay, judged on the later half of the `fresh` origins.

    The whole history is trusted unless it does clearly worse. Recent rows alone would replace
    what was learnt from far more, so they must do much better.
    """
    horizon = data.schema.horizon
    position = pd.factorize(data.times, sort=True)[0]  # of each row in time, across the series
    middle = np.median(position[fresh]) if len(fresh) else 0
    earlier, later = (
        origins[position[origins + horizon] <= middle],
        fresh[position[fresh] >= middle],
    )
    later = later[np.argsort(position[later], kind="stable")]
    if len(earlier) < _FEWEST_WINDOWS or len(later) < _BLOCKS:
        return (
            None if is_whole else "the recent rows are too few for a trial; give the whole history"
        )
    candidate = deepcopy(model)
    train(candidate, earlier)

    def errors(model: Model) -> np.ndarray:
        actual = data.actual[data.horizons(later)]
        scaled = (point_forecast(model, data, later) - actual) / data.scale(later)
        squares = np.nansum(scaled**2, axis=(1, 2))
        return np.array([block.mean() for block in np.array_split(squares, _BLOCKS)])

    old, new = ranks.on_rank_zero(lambda: (errors(model), errors(candidate)))
    if is_whole:
        loss = new - _TOLERATED * old
        is_worse = loss.mean() > loss.std(ddof=1) / np.sqrt(_BLOCKS)
        return "new weights did worse on the newest rows" if is_worse else None
    if new.mean() < _NEW_REGIME * old.mean() and (new < old).all():
        return None
    return "weights from the recent rows alone were not clearly better; give the whole history"
