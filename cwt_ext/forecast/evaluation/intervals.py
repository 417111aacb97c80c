"""Prediction intervals from the errors on validation rows (split conformal prediction).

An error is measured in units of how restless the target was in its window, so intervals widen
in rough spells and narrow in calm ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cwt_ext.forecast.data.dataset import Dataset


@dataclass(frozen=True)
class Calibration:
    widths: np.ndarray  # (levels, steps, targets)
    usual_restlessness: np.ndarray  # (targets,)

    @classmethod
    def fit(
        cls, data: Dataset, origins: np.ndarray, forecast: np.ndarray, levels: Sequence[float]
    ) -> "Calibration":
        usual = _restlessness(data, origins, 0).mean(axis=0)
        usual[usual == 0] = 1
        actual = data.actual[origins[:, None] + np.array(data.schema.layout.leads)]
        sizes = np.sort(np.abs(actual - forecast) / _unit(data, origins, usual), axis=0)
        counts = (~np.isnan(sizes)).sum(axis=0)  # NaN sorts last
        ranks = np.ceil(np.multiply.outer(levels, counts + 1)).clip(1, counts.clip(1)).astype(int)
        widths = np.take_along_axis(sizes, ranks - 1, axis=0)
        # The largest of n errors holds only n / (n + 1). Past that, a normal tail carries it on.
        wanted = _normal_width(np.array(levels))[:, None, None]
        widths *= (wanted / _normal_width(counts.clip(1) / (counts.clip(1) + 1))).clip(1)
        # A step at which a sparse target was never read gets that target's widest interval.
        widest = np.nan_to_num(widths).max(axis=1, keepdims=True)
        return cls(np.where(np.isnan(widths), widest, widths), usual)

    def updated(self, data: Dataset, origins: np.ndarray, forecast: np.ndarray) -> "Calibration":
        """Scale the widths by how large these errors are for them; more, if there are many."""
        actual = data.actual[origins[:, None] + np.array(data.schema.layout.leads)]
        if not len(self.widths):
            return self
        ratios = np.abs(actual - forecast) / self.half_widths(data, origins)[-1].clip(1e-300)
        weight = len(origins) / (len(origins) + 200)
        ratio = np.nan_to_num(np.nanquantile(ratios, 0.95, axis=(0, 1)), nan=1).clip(0.1, 10)
        return Calibration(self.widths * ratio**weight, self.usual_restlessness)

    def half_widths(self, data: Dataset, origins: np.ndarray) -> np.ndarray:
        """(levels, origins, steps, targets), in the table's units."""
        return self.widths[:, None] * _unit(data, origins, self.usual_restlessness)


def _normal_width(levels: np.ndarray) -> np.ndarray:
    return torch.from_numpy(levels).erfinv().numpy()


def _unit(data: Dataset, origins: np.ndarray, usual: np.ndarray) -> np.ndarray:
    # Half of the usual is added because a calm window is no promise of a calm horizon.
    return (_restlessness(data, origins, usual) + usual / 2)[:, None] * data.scale(origins)


def _restlessness(data: Dataset, origins: np.ndarray, usual: np.ndarray | float) -> np.ndarray:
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
