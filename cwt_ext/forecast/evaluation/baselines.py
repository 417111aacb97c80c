"""The simple forecasts that a model has to beat. None reads a row after its origin."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.models.naive import naive_rows

# By the back-test's column, as sentences and tables name them.
BASELINES = {
    "persistence": "persistence",
    "seasonal": "seasonal naive",
    "mean": "the mean",
    "seasonal_mean": "the four-season mean",
    "weekly": "last week",
    "weekly_mean": "the four-week mean",
    "last_lab": "the last lab value",
}
_SEASONS_AVERAGED = 4
_WEEK = 7 * 86_400


def simple_forecasts(
    data: Dataset, origins: np.ndarray, samples: np.ndarray | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Those that suit the task, as (origins, steps, targets); NaN where one has no reading.

    `samples` are the lab values that a soft sensor was given: (rows, targets).
    """

    def a_season_earlier(values: np.ndarray, season: int) -> np.ndarray:
        return values[naive_rows(data.windows, data.tensor(origins), season).cpu().numpy()]

    season = data.schema.season
    yield "persistence", a_season_earlier(data.latest, 1)
    yield "seasonal", a_season_earlier(data.latest, season)
    yield "mean", data.training_mean(origins).repeat(data.schema.layout.steps, axis=1)
    if samples is not None:
        last = pd.DataFrame(samples).groupby(data.series).shift().groupby(data.series).ffill()
        held = last.to_numpy()[origins, None]
        yield "last_lab", np.where(np.isnan(held), data.training_mean(origins), held)
    if not data.schema.horizon:
        return
    yield "seasonal_mean", a_season_earlier(_mean_over_seasons(data, season), season)
    grid = data.table.grid
    week = _WEEK / grid.count if grid.unit == "second" else 0
    if week % 1 == 0 and week not in (0, season) and week < (data.stop - data.start).max():
        yield "weekly", a_season_earlier(data.latest, int(week))
        yield "weekly_mean", a_season_earlier(_mean_over_seasons(data, int(week)), int(week))


def fair_baselines(backtest: pd.DataFrame) -> list[str]:
    """The columns that a model is judged against. A soft sensor's know no more than it does."""
    if "mean" in backtest and not backtest["step"].any():
        return [name for name in ("mean", "last_lab") if name in backtest]
    return [name for name in BASELINES if name in backtest]


def _mean_over_seasons(data: Dataset, season: int) -> np.ndarray:
    """For each row, the mean of its reading and of those at the same point of earlier seasons."""
    rows = np.arange(len(data.actual))
    total, count = np.zeros((2, *data.actual.shape))
    for back in range(0, _SEASONS_AVERAGED * season, season):
        earlier = np.roll(data.actual, back, axis=0)
        counts = (rows - back >= data.start)[:, None] & ~np.isnan(earlier)
        total += np.where(counts, earlier, 0)
        count += counts
    return np.where(count > 0, total / count.clip(1), np.nan)
