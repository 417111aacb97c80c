"""The forecasts that anyone could make without a model."""

from typing import Any

import torch
from torch import Tensor

from cwt_ext.forecast.data.windows import Windows
from cwt_ext.forecast.models.base import Model, Task


def naive_rows(windows: Windows, origins: Tensor, season: int) -> Tensor:
    """For each origin and step, the latest row seen that is whole seasons earlier.

    Where the series does not reach that far back, it is the last row seen, as for persistence.
    """
    leads = torch.tensor(windows.layout.leads, device=origins.device)
    seasons = ((leads + season - 1) // season).clamp(min=1)
    rows = origins[:, None] + leads - season * seasons
    start = windows.start[origins, None]
    last_seen = origins[:, None] - (0 if windows.layout.horizon else 1)
    return torch.where(rows >= start, rows, last_seen).maximum(start)


class Persistence(Model):
    """The last reading."""

    @property
    def season(self) -> int:
        return 1

    def fit(self, task: Task) -> None:
        """There is nothing to learn."""

    def update(self, task: Task) -> None:
        """There is nothing to learn."""

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        rows = naive_rows(windows, origins, self.season).T
        values = windows.latest[rows]
        return (windows.edited(values, rows, origins) if self.layout.own else values).transpose(
            0, 1
        )

    def tensors(self) -> dict[str, Tensor]:
        return {}

    def restore(self, tensors: dict[str, Tensor], choices: dict[str, Any]) -> None:
        """There is nothing to restore."""


class SeasonalNaive(Persistence):
    """The reading one season earlier."""

    @property
    def season(self) -> int:
        return self.layout.season
