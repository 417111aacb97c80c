"""Whether two models' errors differ by more than chance.

Chance enters twice: through the seeds, and through the stretch of time that happened to be
tested. Neighbouring errors are related, so time is judged in long blocks, the same for both.
Blocks are resampled, since a symmetric interval lets one very bad block hide a tenfold loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

Blocks = Sequence[Sequence[float]]
"""For each block of time, the sum of squared errors and their number."""

_MOST_BLOCKS = 20
_FEWEST_BLOCKS = 6  # fewer would all favour one model by luck too often
_RESAMPLES = 4_000
_HORIZONS_PER_BLOCK = 4
_TINY = 1e-30  # stands in for an error of zero
# Student's t for a two-sided 95% interval, by degrees of freedom.
_STUDENT = {math.inf: 1.96, 20: 2.086, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


@dataclass(frozen=True)
class Ratio:
    """One mean RMSE over another, with its 95% interval. What is unknown is NaN."""

    value: float
    low: float
    high: float

    @classmethod
    def over_seeds(
        cls, model: np.ndarray, reference: np.ndarray, below: float = 0.0, above: float = 0.0
    ) -> "Ratio":
        """From each seed's RMSE. `below` and `above` are further margins of the logarithm."""
        sides = [np.maximum(side, _TINY) for side in (model, reference)]
        seeds = math.hypot(*(margin_of_mean(side) / side.mean() for side in sides))
        value = float(sides[0].mean() / sides[1].mean())
        down, up = (math.exp(math.hypot(seeds, margin)) for margin in (below, above))
        return cls(value, value / down, value * up)

    @property
    def verdict(self) -> str:
        if math.isnan(self.low):
            return "cannot tell"
        return "worse" if self.low > 1 else "better" if self.high < 1 else "within noise"


def time_blocks(backtest: pd.DataFrame) -> np.ndarray:
    """Cut the origins into blocks of a few horizons or more, and give each row's block."""
    origin, origins = pd.factorize(backtest["origin"], sort=True)
    step = backtest["step"].to_numpy()
    pairs = np.count_nonzero(np.bincount(origin * (step.max() + 1) + step))
    overlap = pairs / backtest["time"].nunique()
    count = int(np.clip(len(origins) // (_HORIZONS_PER_BLOCK * overlap), 1, _MOST_BLOCKS))
    return origin * count // len(origins)


def block_errors(block: np.ndarray, errors: ArrayLike) -> Blocks:
    """Sum the squared errors of the rows in each block."""
    sums = [np.bincount(block, weights) for weights in (np.square(errors), None)]
    return np.stack(sums, axis=1).tolist()


def ratio(model: Sequence[Blocks], reference: Sequence[Blocks]) -> Ratio:
    """Each side has the blocks of each of its seeds. One seed counts as having no spread."""
    sides = [np.array(side, float).reshape(len(side), -1, 2) for side in (model, reference)]
    sides = [side[:, side[0, :, 1] > 0] for side in sides]
    if not (blocks := sides[0].shape[1]):
        return Ratio(math.nan, math.nan, math.nan)
    own, other = (_rmse(side.sum(axis=1)) for side in sides)
    if blocks < _FEWEST_BLOCKS:
        return Ratio.over_seeds(own, other, math.nan, math.nan)
    draws = np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _RESAMPLES)
    own_drawn, other_drawn = (_rmse(draws @ side).mean(axis=0) for side in sides)
    moves = np.log(own_drawn / own.mean()) - np.log(other_drawn / other.mean())
    # Plain percentiles of few blocks are too narrow; these are widened as Student's t would be.
    tail = NormalDist().cdf(-_student(blocks) * math.sqrt(blocks / (blocks - 1)))
    return Ratio.over_seeds(own, other, *np.quantile(moves, [tail, 1 - tail]))


def margin_of_mean(values: np.ndarray) -> float:
    """Half the width of the 95% interval of the mean; 0 for one value."""
    if len(values) < 2:
        return 0.0
    return float(_student(len(values)) * values.std(ddof=1) / math.sqrt(len(values)))


def _student(count: int) -> float:
    return float(np.interp(1 / (count - 1), [1 / n for n in _STUDENT], list(_STUDENT.values())))


def _rmse(sums: np.ndarray) -> np.ndarray:
    return np.sqrt(sums[..., 0] / sums[..., 1]).clip(min=_TINY)
