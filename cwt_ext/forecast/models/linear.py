"""The linear path: persistence, corrected by two ridge regressions that are solved exactly.

The first reads each target's own window; the second reads every column. Each may use more or
fewer kinds of feature, or none, and takes more only for a clear gain on validation rows. Most
features are changes since the origin, so a drifting level does not lead the forecast astray.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import Batch, WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Model, Task
from cwt_ext.forecast.settings import Settings

_PENALTIES = (1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0, 10.0)
_MOST_TRAINING_WINDOWS = 32_768
_MOST_VALIDATION_WINDOWS = 4_096
_ENOUGH_VALIDATION_WINDOWS = 512
_FEWEST_TRAINING_WINDOWS = 8
_MOST_LAG_FEATURES = 320
_MOST_OWN_LAGS = 512
_MOST_GRAM_ENTRIES = 1 << 23
_RECENT_LAGS = 3
_TOLERATED = 1.5
_BLOCKS = 12

Forecast = Callable[[Batch], Tensor]


class Stage(nn.Module):
    """One ridge regression on each of `groups` sets of features."""

    weight: Tensor
    candidates: dict[str, tuple[str, ...]]  # sets of kinds of feature, the plainest first

    def __init__(self, layout: WindowLayout, groups: int) -> None:
        super().__init__()
        self.layout = layout
        example = Batch(
            torch.zeros(layout.window, 1, layout.channels),
            torch.zeros(1, layout.steps, layout.ahead),
        )
        kinds = self.features(example)
        self._kinds = [kind for kind, values in kinds for _ in range(values.shape[2])]
        outputs = layout.steps * layout.targets // groups
        self.register_buffer("weight", torch.zeros(groups, len(self._kinds), outputs))

    def features(self, batch: Batch) -> list[tuple[str, Tensor]]:
        """Each with its kind, as (groups, origins, some)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        change = torch.bmm(self._design(batch), self.weight).transpose(0, 1)
        return change.reshape(-1, self.layout.targets, self.layout.steps).transpose(1, 2)

    def choose(self, task: Task, before: Forecast, levels: bool) -> dict[str, Any] | None:
        """Fit what `before` leaves over, and return the choice that `refit` needs."""
        solvers, held_out = [], []
        for train, validation in _folds(task):
            solvers.append(self._solver(task.windows, train, before))
            pieces = zip(*self._examples(task.windows, validation, before), strict=True)
            held_out.append([torch.cat(piece, dim=1) for piece in pieces])

        def errors(weights: list[Tensor]) -> Tensor:
            misses = [
                torch.baddbmm(residual, design, weight, alpha=-1)
                for (design, residual), weight in zip(held_out, weights, strict=True)
            ]
            return torch.cat([miss.square_().nansum(dim=(0, 2)) for miss in misses]).double()

        choice, least = None, errors([self.weight.zero_()] * len(solvers))
        for candidate, kinds in self.candidates.items():
            if "level" in kinds and not levels:
                continue
            weights = {p: [solve(candidate, p) for solve in solvers] for p in _PENALTIES}
            tried = {penalty: errors(weight) for penalty, weight in weights.items()}
            penalty = min(tried, key=lambda penalty: tried[penalty].sum().item())
            if _is_clear_gain(least - tried[penalty]):
                choice, least = {"features": candidate, "penalty": penalty}, tried[penalty]
                self.weight.copy_(weights[penalty][-1])
        return choice

    def refit(self, task: Task, before: Forecast, choice: dict[str, Any]) -> None:
        solve = self._solver(task.windows, task.train, before)
        self.weight.copy_(solve(choice["features"], choice["penalty"]))

    def _design(self, batch: Batch) -> Tensor:
        return torch.cat([values for _, values in self.features(batch)], dim=2)

    def _examples(
        self, windows: Windows, origins: Tensor, before: Forecast
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in windows.chunks(origins):
            batch = windows.gather(chunk)
            residual = (windows.actual(chunk) - before(batch)).transpose(1, 2)
            grouped = residual.reshape(len(chunk), len(self.weight), -1).transpose(0, 1)
            yield self._design(batch), grouped

    def _solver(
        self, windows: Windows, origins: Tensor, before: Forecast
    ) -> Callable[[str, float], Tensor]:
        groups, width, outputs = self.weight.shape
        origins = spread_out(origins, _MOST_TRAINING_WINDOWS)
        complete = _fully_read(windows, origins)
        # Outputs that are read in the same windows share one system of equations. Those of a
        # sparse target need one each; failing room, a window counts by the share that were read.
        systems = 1
        if 2 * len(complete) >= len(origins):
            origins = complete
        elif groups * outputs * width**2 <= _MOST_GRAM_ENTRIES:
            systems = outputs
        gram = self.weight.new_zeros(groups * systems, width, width, dtype=torch.float64)
        moment = gram.new_zeros(len(gram), width, outputs // systems)
        for design, residual in self._examples(windows, origins, before):
            residual = residual.unflatten(2, (systems, -1)).transpose(1, 2).flatten(0, 1)
            share = residual.isfinite().double().mean(dim=2, keepdim=True)
            design = design.double().repeat_interleave(systems, dim=0)
            gram.baddbmm_((design * share).mT, design)
            moment.baddbmm_(design.mT, residual.nan_to_num().double())
        size = gram.diagonal(dim1=1, dim2=2).sqrt()[..., None]
        inverse_size = torch.where(size > 1e-6, 1 / size, 0)
        gram, moment = gram * inverse_size * inverse_size.mT, moment * inverse_size

        def solve(candidate: str, penalty: float) -> Tensor:
            used = [i for i, kind in enumerate(self._kinds) if kind in self.candidates[candidate]]
            system = gram[:, used][:, :, used]
            system.diagonal(dim1=1, dim2=2).add_(penalty)
            weight = torch.zeros_like(moment)
            weight[:, used] = torch.cholesky_solve(moment[:, used], torch.linalg.cholesky(system))
            weight = (weight * inverse_size).float()
            return weight.unflatten(0, (groups, systems)).transpose(1, 2).flatten(2)

        return solve


class OwnWindow(Stage):
    """Each target from its own window and the calendar."""

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__(layout, groups=layout.targets)
        self.candidates = {
            "recent changes": ("recent",),
            "changes": ("recent", "older"),
            "changes, calendar": ("recent", "older", "calendar"),
            "changes, calendar, level": ("recent", "older", "calendar", "level"),
        }

    def features(self, batch: Batch) -> list[tuple[str, Tensor]]:
        own = batch.past[-_MOST_OWN_LAGS:, :, : self.layout.targets].permute(2, 1, 0)
        changes = own[..., :-1] - own[..., -1:]
        return [
            ("older", changes[..., :-_RECENT_LAGS]),
            ("recent", changes[..., -_RECENT_LAGS:]),
            ("level", own.mean(dim=2, keepdim=True)),
            ("calendar", _calendar(batch, self.layout).expand(len(own), -1, -1)),
        ]


class AllColumns(Stage):
    """All targets from the latest rows of every column, and from what is known ahead."""

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__(layout, groups=1)
        changes = ("recent", "known")
        levels = (*changes, "level", "calendar")
        self.candidates = {
            "recent changes": changes,
            "recent changes, levels": levels,
            "changes": (*changes, "older"),
            "changes, levels": (*levels, "older"),
        }

    def features(self, batch: Batch) -> list[tuple[str, Tensor]]:
        layout = self.layout
        last = batch.past[-1, :, : layout.readings]
        known = batch.ahead[..., : layout.known] - last[:, None, layout.readings - layout.known :]
        kinds = [
            ("level", last),
            ("calendar", _calendar(batch, layout)),
            ("known", known.flatten(1)),
        ]
        for start, stop in ((0, layout.own), (layout.own, layout.readings)):
            lags = _MOST_LAG_FEATURES // max(1, stop - start)
            changes = (batch.past[-lags - 1 : -1, :, start:stop] - last[:, start:stop]).transpose(
                0, 1
            )
            kinds.append(("older", changes[:, :-_RECENT_LAGS].flatten(1)))
            kinds.append(("recent", changes[:, -_RECENT_LAGS:].flatten(1)))
        return [(kind, values[None]) for kind, values in kinds]


class Chain(nn.Module):
    """Persistence and then the stages, each correcting the forecast so far."""

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__()
        self.layout = layout
        self.stages: dict[str, Stage] = {}
        if layout.own:
            self.stages["own_window"] = OwnWindow(layout)
        if layout.readings > 1 or not layout.own:
            self.stages["all_columns"] = AllColumns(layout)
        for name, stage in self.stages.items():
            self.add_module(name, stage)
        self.choices: dict[str, Any] = {}  # for the stages in use

    def forward(self, batch: Batch) -> Tensor:
        layout = self.layout
        forecast = batch.past.new_zeros(len(batch.ahead), layout.steps, layout.targets)
        if layout.own:
            forecast += batch.past[-1, :, None, : layout.own]
        for name, stage in self.stages.items():
            if name in self.choices:
                forecast += stage(batch)
        return forecast

    def choose(self, task: Task, levels: bool) -> None:
        for name, stage in self.stages.items():
            if choice := stage.choose(task, self, levels):
                self.choices[name] = choice

    def refit(self, task: Task) -> None:
        used = [name for name in self.stages if name in self.choices]
        for name in used:
            self.stages[name].weight.zero_()
        for name in used:
            self.stages[name].refit(task, self, self.choices[name])


class Linear(Model):
    """The linear path by itself.

    A forecast that leans on levels fails badly once one has moved for good. So a second chain
    does without them, and takes over where the two differ far more than they ever did before.
    """

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__(settings, layout)
        self.main, self.fallback = Chain(layout), Chain(layout)
        self.weights = nn.ModuleDict({"main": self.main, "fallback": self.fallback})
        self.weights.register_buffer("tolerance", torch.zeros(layout.steps, layout.targets))
        self.weights.to(settings.torch_device)

    @property
    def tolerance(self) -> Tensor:
        return self.weights.get_buffer("tolerance")

    def __call__(self, batch: Batch) -> Tensor:
        forecast = self.main(batch)
        if "fallback" not in self.choices:
            return forecast
        fallback = self.fallback(batch)
        return forecast.where((forecast - fallback).abs() <= self.tolerance, fallback)

    def fit(self, task: Task) -> None:
        task = replace(task, validation=spread_out(task.validation, _MOST_VALIDATION_WINDOWS))
        self.main.choose(task, levels=True)
        self.choices = {"main": self.main.choices}
        if self.layout.own and any("level" in c["features"] for c in self.main.choices.values()):
            self.fallback.choose(task, levels=False)
            self.choices["fallback"] = self.fallback.choices
            self._measure_tolerance(task)

    def update(self, task: Task) -> None:
        self.main.refit(task)
        if "fallback" in self.choices:
            self.fallback.refit(task)
            self._measure_tolerance(task)

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        return self(windows.gather(origins))

    def tensors(self) -> dict[str, Tensor]:
        return self.weights.state_dict()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.weights.load_state_dict(tensors)
        self.adopt(self.choices)

    def adopt(self, choices: dict[str, Any]) -> None:
        """Take back the choices that go with restored weights."""
        self.choices = choices
        self.main.choices, self.fallback.choices = choices["main"], choices.get("fallback", {})

    def _measure_tolerance(self, task: Task) -> None:
        origins = spread_out(torch.cat([task.train, task.validation]), _MOST_TRAINING_WINDOWS)
        batches = map(task.windows.gather, task.windows.chunks(origins))
        gaps = [(self.main(batch) - self.fallback(batch)).abs().amax(dim=0) for batch in batches]
        self.tolerance.copy_(_TOLERATED * torch.stack(gaps).amax(dim=0))


def block_means(values: Tensor) -> Tensor:
    """Neighbouring windows overlap, so only long blocks of them vary independently."""
    blocks = values.tensor_split(min(_BLOCKS, len(values)))
    return torch.stack([block.mean(dim=0) for block in blocks])


def _folds(task: Task) -> Iterator[tuple[Tensor, Tensor]]:
    """Origins to fit on, and later ones to judge by; the last pair is the task's own.

    A few validation windows would choose by luck, so the last two fifths of the training
    windows then take their turn as well.
    """
    if len(task.validation) < _ENOUGH_VALIDATION_WINDOWS:
        fifths = task.train.tensor_split(5)
        for number in (3, 4):
            earlier, later = torch.cat(fifths[:number]), fifths[number]
            earlier = earlier[earlier + task.windows.layout.horizon <= later[0]]
            if len(earlier) >= _FEWEST_TRAINING_WINDOWS:
                yield earlier, spread_out(later, _MOST_VALIDATION_WINDOWS)
    yield task.train, task.validation


def _is_clear_gain(gains: Tensor) -> bool:
    """Whether the mean gain is more than its standard error."""
    blocks = block_means(gains)
    return bool(blocks.mean() > blocks.std() / len(blocks) ** 0.5)


def _fully_read(windows: Windows, origins: Tensor) -> Tensor:
    read = [windows.actual(chunk).isfinite().flatten(1).all(1) for chunk in windows.chunks(origins)]
    return origins[torch.cat(read)]


def _calendar(batch: Batch, layout: WindowLayout) -> Tensor:
    """The calendar of the first step, which settles that of the rest, and a constant."""
    return nn.functional.pad(batch.ahead[:, 0, layout.known :], (0, 1), value=1.0)
