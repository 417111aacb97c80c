"""Prediction intervals: split conformal prediction, adapted to the errors seen since.

An error is measured in units of the target's volatility in its window, so intervals widen in rough
spells and narrow in calm ones. Widths start as quantiles of validation errors. Each later miss then
widens an interval and each hit narrows it, as in adaptive conformal inference (Gibbs and Candès).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
import pandas as pd

from cwt_ext.forecast.data.dataset import Dataset

_ERRORS_FOR_A_QUANTILE = 30
_FEWEST_ERRORS = 3
_SLOWEST_RATE, _FASTEST_RATE = 0.05, 0.5
_MOST_PER_HORIZON = 3
_NARROWEST, _WIDEST = np.log(0.2), np.log(20)
_MOST_BLOCKS = 4_096
_SHORTEST_MEMORY = 512
_STRETCHES = 32


@dataclass(frozen=True)
class Calibration:
    widths: np.ndarray  # (levels, steps, targets)
    usual_volatility: np.ndarray  # (targets,)
    rate: np.ndarray  # how far a row of misses moves the logarithm of the widths
    short_history: np.ndarray  # (targets,), how much larger errors are from a window alone
    memory: np.ndarray  # the origins after which the widths have all but forgotten a miss

    @classmethod
    def fit(
        cls,
        data: Dataset,
        origins: np.ndarray,
        forecast: np.ndarray,
        levels: Sequence[float],
        short_history: np.ndarray,
    ) -> Self:
        usual = _volatility(data, origins, 0).mean(axis=0)
        usual[usual == 0] = 1
        errors = np.abs(data.actual[data.horizons(origins)] - forecast)
        sizes = np.sort(errors / _unit(data, origins, usual, short_history), axis=0)
        counts, steps = (~np.isnan(sizes)).sum(axis=0), sizes.shape[1]  # NaN sorts last
        ranks = np.ceil(np.multiply.outer(levels, counts + 1)).clip(1, counts.clip(1)).astype(int)
        quantiles = np.nan_to_num(np.take_along_axis(sizes, ranks - 1, axis=0))
        # A quantile of few errors is mostly luck, so it gives way to their mean and a usual shape.
        independent = counts / np.sqrt(steps)
        shaped = _mean_by_step(sizes, counts) * _student_widths(levels, independent.max(axis=0))
        share = independent / (independent + _ERRORS_FOR_A_QUANTILE)
        rate = _rate(np.unique(origins - data.start[origins]), steps)
        memory = round(_SHORTEST_MEMORY * max(1, _SLOWEST_RATE / rate))
        widths = share * quantiles + (1 - share) * shaped
        return cls(widths, usual, np.array(rate), short_history, np.array(memory))

    def allowing_for_drift(
        self, data: Dataset, origins: np.ndarray, forecast: np.ndarray, levels: Sequence[float]
    ) -> Self:
        """For a soft sensor, which cannot see its bias wander. `origins` span all that it knows.

        Its validation rows show one bias, and later rows will have another. Those two differ by
        twice the variance of the bias from one stretch of rows to the next.
        """
        errors = data.actual[data.horizons(origins)] - forecast
        errors /= _unit(data, origins, self.usual_volatility, self.short_history)
        stretch = np.arange(len(origins)) * _STRETCHES // len(origins)
        stretches = pd.DataFrame(errors[:, 0]).groupby(stretch)
        drift = (stretches.mean() ** 2 - stretches.sem() ** 2).mean().fillna(0).clip(0).to_numpy()
        added = normal_widths(levels)[:, None, None] ** 2 * 2 * drift
        return replace(self, widths=np.sqrt(self.widths**2 + added))

    def updated(
        self, data: Dataset, origins: np.ndarray, forecast: np.ndarray, levels: Sequence[float]
    ) -> Self:
        """With these errors taken in for good."""
        slowest = min(_SLOWEST_RATE, _MOST_PER_HORIZON / data.schema.layout.steps)
        adapting = replace(self, rate=np.array(float(self.rate) or slowest))
        factors, last = adapting._track(data, origins, forecast, levels)
        position = origins - data.start[origins]
        later = factors[:, position >= np.median(position)].mean(axis=1)
        factor = np.exp((later + last[:, np.unique(data.series[origins])].mean(axis=1)) / 2)
        return replace(adapting, widths=_nested(self.widths * factor[:, None], levels))

    def half_widths(self, data: Dataset, origins: np.ndarray) -> np.ndarray:
        """(levels, origins, steps, targets), in the table's units."""
        return self.widths[:, None] * _unit(
            data, origins, self.usual_volatility, self.short_history
        )

    def adapted_half_widths(
        self, data: Dataset, origins: np.ndarray, forecast: np.ndarray, levels: Sequence[float]
    ) -> np.ndarray:
        """`half_widths`, each after those errors of `forecast` that its origin has seen."""
        factors, _ = self._track(data, origins, forecast, levels)
        return _nested(self.half_widths(data, origins) * np.exp(factors[:, :, None]), levels)

    def _track(
        self, data: Dataset, origins: np.ndarray, forecast: np.ndarray, levels: Sequence[float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log factors on the widths: (levels, origins, targets), and the last for each series."""
        readings = np.where(data.findings.measured, data.actual, np.nan)
        errors = np.abs(readings[data.horizons(origins)] - forecast)
        errors /= _unit(data, origins, self.usual_volatility, self.short_history)
        series, position = data.series[origins], origins - data.start[origins]
        distinct = np.unique(position)
        stride = 1 + len(distinct) // _MOST_BLOCKS
        firsts, leads = distinct[::stride], np.array(data.schema.layout.leads).clip(1)
        order = np.argsort(position, kind="stable")
        series, position, sizes = series[order], position[order], errors[order, :, None]
        edges = [*np.searchsorted(position, firsts).tolist(), len(origins)]
        seen = np.searchsorted(firsts, position[:, None] + leads)
        step = self.rate / (stride * len(leads)) * ~np.isnan(sizes)

        state = np.zeros((data.series[-1] + 1, len(levels), errors.shape[2]))
        due = np.zeros((len(firsts) + 1, *state.shape))  # by the block that first sees the outcome
        factors = np.empty((len(origins), *state.shape[1:]))
        widths, allowed = self.widths.swapaxes(0, 1), 1 - np.array(levels)[:, None]
        for number, at in enumerate(map(slice, edges, edges[1:])):
            state = np.minimum(np.maximum(state + due[number], _NARROWEST), _WIDEST)
            factors[at] = factor = state.take(series[at], axis=0)
            missed = sizes[at] > widths * np.exp(factor[:, None])
            np.add.at(due, (seen[at], series[at, None]), step[at] * (missed - allowed))
        factors[order] = factors.copy()
        return factors.swapaxes(0, 1), (state + due[-1]).swapaxes(0, 1)


def normal_widths(levels: Sequence[float]) -> np.ndarray:
    """The half widths that hold these shares of a standard normal distribution."""
    return np.array([NormalDist().inv_cdf((1 + level) / 2) for level in levels])


def _rate(positions: np.ndarray, steps: int) -> float:
    """The fewer the horizons behind the widths, the faster they must learn.

    But misses arrive up to a horizon late, and widths that move far meanwhile would oscillate.
    """
    rate = np.clip(2 * np.sqrt(steps / len(positions)), _SLOWEST_RATE, _FASTEST_RATE)
    apart = np.median(np.diff(positions)) if len(positions) > 1 else 1
    return float(min(rate, _MOST_PER_HORIZON * apart / steps))


def _nested(widths: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Each level adapts by itself, but stays wider than the one below, if only as a flat tail."""
    growth = np.reshape(levels, (-1, *[1] * (widths.ndim - 1)))
    return np.maximum.accumulate(widths / growth) * growth


def _mean_by_step(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A step with too few errors takes the mean of the step before, grown as a random walk's."""
    means = np.nansum(sizes, axis=0) / counts.clip(1)
    known = counts >= counts.max(axis=0).clip(max=_FEWEST_ERRORS)
    steps = np.arange(len(counts))[:, None]
    source = np.maximum.accumulate(np.where(known, steps, known.argmax(axis=0)))
    growth = np.sqrt((steps + 1) / (source + 1)).clip(1)
    return np.take_along_axis(means, source, axis=0) * growth


def _student_widths(levels: Sequence[float], errors: np.ndarray) -> np.ndarray:
    """Student's quantiles by their series in 1 / df, over the mean size of t with 6 df."""
    z = normal_widths(levels)[:, None, None]
    df = errors.clip(2, 6)
    return (z + (z**3 + z) / (4 * df) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * df**2)) / 0.918


def _unit(
    data: Dataset, origins: np.ndarray, usual: np.ndarray, short_history: np.ndarray
) -> np.ndarray:
    layout = data.schema.layout
    enough = min(layout.context, 2 * max((layout.window, *layout.seasons)))
    lengths = data.windows.history_lengths(data.tensor(origins)).cpu().numpy()
    lacking = ((enough - lengths) / max(1, enough - layout.window)).clip(0, 1)[:, None]
    # Half of the usual is added because a calm window is no promise of a calm horizon.
    unit = (_volatility(data, origins, usual) + usual / 2) * short_history**lacking
    return unit[:, None] * data.scale(origins)


def _volatility(data: Dataset, origins: np.ndarray, usual: np.ndarray | float) -> np.ndarray:
    """The mean scaled change from row to row in each window: (origins, targets)."""
    changes = data.schema.window - 1
    if not data.schema.horizon or not changes:
        return np.zeros((len(origins), len(data.schema.targets)))
    latest = data.windows.latest.cpu().double().numpy()
    sizes = np.abs(np.diff(latest, axis=0, prepend=latest[:1]))
    for finding in data.findings.columns:  # a filled or frozen stretch is not a calm one
        if finding.role == "targets":
            sizes[finding.age > 0, finding.channel] = (usual + np.zeros(latest.shape[1]))[
                finding.channel
            ]
    running = np.cumsum(sizes, axis=0)
    return (running[origins] - running[origins - changes]) / changes
