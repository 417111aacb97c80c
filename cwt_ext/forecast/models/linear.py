"""The linear path: two forecasts from each target's own past, blended, then the other columns.

The structural forecast needs few rows and reads far back. The ridge autoregression needs many,
and then learns what no structure states. A second ridge regression corrects their blend.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import Batch, WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Precomputed, Task, TorchModel
from cwt_ext.forecast.models.ridge import (
    AllColumns,
    Features,
    Forecast,
    OwnWindow,
    RidgeChoice,
    RidgeStage,
)
from cwt_ext.forecast.models.structural import StructuralMixture
from cwt_ext.forecast.settings import Settings

_MOST_TRAINING_WINDOWS = 32_768
_MOST_VALIDATION_WINDOWS = 4_096
_FEW_HORIZONS = 5
_TOLERATED = 1.5


class Chain(nn.Module):
    """The ridge regressions around a structural forecast; without `levels`, of changes alone."""

    def __init__(self, layout: WindowLayout, levels: bool) -> None:
        super().__init__()
        self.layout, self.levels = layout, levels
        self.own_window = OwnWindow(layout) if layout.own else None
        self.all_columns = AllColumns(layout) if layout.readings > 1 or not layout.own else None
        self.structural_share = nn.Buffer(torch.zeros(layout.targets))

    @property
    def stages(self) -> dict[str, RidgeStage]:
        return {name: m for name, m in self.named_children() if isinstance(m, RidgeStage)}

    @property
    def uses_levels(self) -> bool:
        return any(s.choice and Features.LEVEL in s.choice.features for s in self.stages.values())

    def forward(self, batch: Batch, structural: Tensor | None) -> Tensor:
        return self._from_own_past(batch, structural) + _apply(self.all_columns, batch)

    def choose(self, task: Task, structural: Precomputed | None) -> None:
        if self.own_window:
            self.own_window.choose(task, self._persistence, self.levels)
        if structural:
            self._choose_share(task.windows, task.validation, structural(task.validation))
        if self.all_columns:
            self.all_columns.choose(task, self._before_all_columns(structural), self.levels)

    def refit(self, task: Task, structural: Precomputed | None) -> None:
        if self.own_window:
            self.own_window.refit(task, self._persistence)
        if self.all_columns:
            self.all_columns.refit(task, self._before_all_columns(structural))

    def to_json(self) -> dict[str, Any]:
        ridges = {name: s.choice.to_json() for name, s in self.stages.items() if s.choice}
        return ridges | {"structural_share": self.structural_share.tolist()}

    def restore(self, choices: dict[str, Any]) -> None:
        for name, stage in self.stages.items():
            stage.choice = RidgeChoice.from_json(choices[name]) if name in choices else None

    def _persistence(self, _: Tensor | None, batch: Batch) -> Tensor:
        """For a soft sensor, the targets' mean."""
        layout = self.layout
        last = batch.past[-1, :, None, : layout.own] if layout.own else batch.past.new_zeros(())
        return last.expand(len(batch.ahead), layout.steps, layout.targets)

    def _from_own_past(self, batch: Batch, structural: Tensor | None) -> Tensor:
        ridge = self._persistence(None, batch) + _apply(self.own_window, batch)
        return ridge if structural is None else ridge.lerp(structural, self.structural_share)

    def _before_all_columns(self, structural: Precomputed | None) -> Forecast:
        return lambda at, batch: self._from_own_past(batch, structural(at) if structural else None)

    def _choose_share(self, windows: Windows, origins: Tensor, structural: Tensor) -> None:
        """By least squares. With few horizons to judge by, the structural forecast is the safer."""
        self.structural_share.fill_(1)
        if not len(origins):
            return
        batches = map(windows.gather, windows.chunks(origins))
        other = torch.cat([self._from_own_past(batch, None) for batch in batches]) - structural
        errors = windows.actual(origins) - structural
        weighted = other * windows.size[origins, None].square() * errors.isfinite()
        best = (weighted * errors).nansum(dim=(0, 1)) / (weighted * other).sum(dim=(0, 1))
        horizons = len(origins) / self.layout.steps
        share = 1 - best.clamp(0, 1) * horizons / (horizons + _FEW_HORIZONS)
        self.structural_share.copy_(share.nan_to_num())  # none, if it has nothing else to say


class Linear(TorchModel):
    """The linear path by itself.

    A forecast that leans on levels fails badly once one has moved for good. So a second chain
    does without them, and takes over where the two differ far more than they ever did before.
    """

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__(settings, layout)
        self.structural = StructuralMixture(layout)
        self.main, self.fallback = Chain(layout, levels=True), Chain(layout, levels=False)
        self.tolerance = nn.Buffer(torch.zeros(layout.steps, layout.targets))
        self.to(settings.torch_device)

    @property
    def choices(self) -> dict[str, Any]:
        fallback = {"fallback": self.fallback.to_json()} if self._has_fallback else {}
        return {"main": self.main.to_json(), **fallback}

    def forward(self, windows: Windows, origins: Tensor) -> Tensor:
        structural, forecasts = self._structural(windows, origins), []
        for chunk in windows.chunks(origins):
            inputs = windows.gather(chunk), structural(chunk) if structural else None
            forecast = self.main(*inputs)
            if self._has_fallback:
                fallback = self.fallback(*inputs)
                forecast = forecast.where((forecast - fallback).abs() <= self.tolerance, fallback)
            forecasts.append(forecast)
        return torch.cat(forecasts)

    def fit(self, task: Task) -> None:
        self.structural.choose(task.windows, torch.cat([task.train, task.validation]))
        self._learn(task, Chain.choose)

    def update(self, task: Task) -> None:
        self.structural.reweigh(task.windows, task.train)
        if any(stage.choice for stage in self.main.stages.values()):
            self._learn(task, Chain.refit)

    def restore(self, tensors: dict[str, Tensor], choices: dict[str, Any]) -> None:
        self.load_state_dict(tensors)
        self.main.restore(choices["main"])
        self.fallback.restore(choices.get("fallback", {}))

    @property
    def _has_fallback(self) -> bool:
        return bool(self.layout.own) and self.main.uses_levels

    def _structural(self, windows: Windows, origins: Tensor) -> Precomputed | None:
        if not len(self.structural.candidates):
            return None
        return Precomputed(windows, origins, windows.from_own_past(self.structural, origins))

    def _learn(self, task: Task, learn: Callable[[Chain, Task, Precomputed | None], None]) -> None:
        windows, train = task.windows, spread_out(task.train, _MOST_TRAINING_WINDOWS)
        validation = spread_out(task.validation, _MOST_VALIDATION_WINDOWS)
        task, origins = (
            replace(task, train=train, validation=validation),
            torch.cat([train, validation]),
        )
        structural = self._structural(windows, origins)
        learn(self.main, task, structural)
        if self._has_fallback:
            learn(self.fallback, task, structural)
            self.tolerance.zero_()
            for chunk in windows.chunks(origins):
                inputs = windows.gather(chunk), structural(chunk) if structural else None
                gap = (self.main(*inputs) - self.fallback(*inputs)).abs().amax(dim=0)
                self.tolerance.clamp_(min=_TOLERATED * gap)


def _apply(stage: RidgeStage | None, batch: Batch) -> Tensor | float:
    return stage(batch) if stage and stage.choice else 0.0
