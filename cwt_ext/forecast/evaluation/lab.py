"""A soft sensor's drift, corrected from occasional laboratory values.

The bias is an exponentially weighted mean of the errors at the samples. Several weights run side
by side, and each counts by how well it has predicted the samples so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.leaps import leapt_rows
from cwt_ext.forecast.evaluation.intervals import normal_widths
from cwt_ext.forecast.evaluation.scenarios import point_forecast
from cwt_ext.forecast.models import Model
from cwt_ext.tables import Table

_GAINS = np.array([0.0, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 1.0])
_MEMORY = 50  # samples
_PRIOR = 3  # the calibrated interval counts as this many samples
_MISTYPED = 4.0  # a sample moves the bias as if it were at most this many deviations off
_OVERDUE = 3  # times the usual wait for a sample
_REMEDY = "Check the lab values; after a real step, fit again."


@dataclass(frozen=True)
class Correction:
    """For each row and target, from the samples before that row."""

    bias: np.ndarray
    weight: np.ndarray  # of `variance`, against the calibrated interval
    variance: np.ndarray  # of the corrected errors

    @classmethod
    def of(cls, model: Model, data: Dataset, lab: Table, usual: np.ndarray) -> "Correction":
        """`usual` is each target's error on the validation rows."""
        samples = place_samples(lab, data)
        errors = np.full_like(samples, np.nan)
        rows = data.estimable()
        if len(rows := rows[~np.isnan(samples[rows]).all(axis=1)]):
            errors[rows] = samples[rows] - point_forecast(model, data, rows)[:, 0]
        if np.isnan(errors).all():
            raise InputError("no lab value falls on a row that the table gives an estimate for")
        parts = np.zeros((3, *errors.shape))
        for span in data.table.spans.values():
            for target, own in enumerate(errors[span].T):
                parts[:, span, target] = _follow(own, usual[target])
        return cls(*parts)

    def half_widths(
        self, calibrated: np.ndarray, levels: Sequence[float], origins: np.ndarray
    ) -> np.ndarray:
        normal = normal_widths(levels)
        weight, variance = self.weight[origins, None], self.variance[origins, None]
        return np.sqrt((1 - weight) * calibrated**2 + np.multiply.outer(normal**2, variance))


def place_samples(lab: Table, data: Dataset) -> np.ndarray:
    """The lab values on the rows of the table, less any in another unit: (rows, targets)."""
    samples = np.full(data.actual.shape, np.nan)
    names = [column.name for column in data.schema.targets]
    if not any(name in lab.columns for name in names):
        raise InputError(f"the lab values have no column {names[0]!r}")
    grid, times = data.table.grid, lab.frame.index
    kinds = {(each.dtype.kind == "M", not getattr(each, "tz", 0)) for each in (times, data.times)}
    if len(kinds) > 1:
        raise InputError("the lab values need times of the same kind as the table's")
    for series, span in data.table.spans.items():
        if (own := lab.spans.get(series)) is not None:
            # Each goes to the row at or just before it.
            edges = data.times[span].append(grid.after(data.times[span][-1], 1))
            rows = edges.searchsorted(times[own], "right") - 1
            means = lab.frame.iloc[own].reindex(columns=names).astype(float).groupby(rows).mean()
            samples[span] = means.reindex(range(len(edges) - 1))
    for column, own in zip(data.schema.targets, samples.T, strict=True):
        own[leapt_rows(data, column, own, _REMEDY)] = np.nan
    return samples


def with_samples(data: Dataset, samples: np.ndarray) -> Table:
    """The table, with the lab values wherever it has no reading of a target."""
    values = np.where(np.isnan(data.actual), samples, data.actual)
    columns = {column.name: own for column, own in zip(data.schema.targets, values.T, strict=True)}
    return replace(data.table, frame=data.table.frame.assign(**columns))


def _follow(errors: np.ndarray, usual: float) -> np.ndarray:
    """The bias, the samples' weight and their weighted variance at each row: (3, rows)."""
    rows = np.flatnonzero(~np.isnan(errors))
    states = np.zeros((len(rows) + 1, 3))
    biases, losses = np.zeros(len(_GAINS)), np.full(len(_GAINS), _PRIOR * usual**2 + 1e-300)
    bias = count = squares = 0.0
    for number, error in enumerate(errors[rows], start=1):
        limit = _MISTYPED * np.sqrt((squares + _PRIOR * usual**2) / (count + _PRIOR))
        error = bias + np.clip(error - bias, -limit, limit)
        kept = 1 - 1 / _MEMORY
        count, squares = kept * count + 1, kept * squares + (error - bias) ** 2
        losses = kept * losses + (error - biases) ** 2
        biases += _GAINS * (error - biases)
        likelihood = (losses.min() / losses) ** ((count + _PRIOR) / 2)
        bias = likelihood @ biases / likelihood.sum()
        states[number] = bias, count / (count + _PRIOR), squares / (count + _PRIOR)
    earlier = np.searchsorted(rows, np.arange(len(errors)))  # how many samples precede each row
    followed = states[earlier].T
    if len(rows):  # an old correction may no longer hold
        last = rows[np.maximum(earlier - 1, 0)]
        wait = (last - rows[0]) / np.maximum(earlier - 1, 1)
        followed[2] += (np.arange(len(errors)) - last > _OVERDUE * wait) * followed[0] ** 2
    return followed
