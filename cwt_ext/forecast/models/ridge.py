"""Ridge regressions that correct a forecast, solved exactly.

One reads each target's own window; the other reads every column. Each may use more or fewer kinds
of feature, or none, and takes more only for a clear gain on validation rows. Most features are
changes since the origin, so a drifting level does not lead the forecast astray.
"""

from collections.abc import Callable, Iterator
from enum import Flag, auto
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import Batch, WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Task

_PENALTIES = (1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0, 10.0)
_ENOUGH_VALIDATION_WINDOWS = 512
_MOST_WINDOWS_PER_FOLD = 4_096
_FEWEST_TRAINING_WINDOWS = 8
_MOST_LAG_FEATURES = 320
_MOST_OWN_LAGS = 512
_MOST_GRAM_ENTRIES = 1 << 23
_RECENT_LAGS = 3
_BLOCKS = 12

Forecast = Callable[[Tensor, Batch], Tensor]
"""From origins and their windows to (origins, steps, targets)."""


class Features(Flag):
    RECENT = auto()  # changes over the last few rows
    OLDER = auto()
    KNOWN = auto()  # changes of the inputs known ahead
    CALENDAR = auto()
    LEVEL = auto()


class RidgeChoice(NamedTuple):
    features: Features
    penalty: float

    def to_json(self) -> dict[str, Any]:
        names = [str(kind.name).lower() for kind in self.features]
        return {"features": names, "penalty": self.penalty}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        features = sum(Features[name.upper()].value for name in saved["features"])
        return cls(Features(features), float(saved["penalty"]))


class RidgeStage(nn.Module):
    """One ridge regression on each of `groups` sets of features."""

    candidates: ClassVar[tuple[Features, ...]]  # the plainest first

    def __init__(self, layout: WindowLayout, groups: int) -> None:
        super().__init__()
        self.layout = layout
        self.choice: RidgeChoice | None = None  # None: it corrects nothing
        example = Batch(
            torch.zeros(layout.window, 1, layout.channels),
            torch.zeros(1, layout.steps, layout.ahead),
        )
        kinds = self.features(example)
        self._kinds = [kind for kind, values in kinds for _ in range(values.shape[2])]
        outputs = layout.steps * layout.targets // groups
        self.weight = nn.Buffer(torch.zeros(groups, len(self._kinds), outputs))

    def features(self, batch: Batch) -> list[tuple[Features, Tensor]]:
        """Each with its kind, as (groups, origins, some)."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        change = torch.bmm(self._design(batch), self.weight).transpose(0, 1)
        return change.reshape(-1, self.layout.targets, self.layout.steps).transpose(1, 2)

    def choose(self, task: Task, before: Forecast, levels: bool) -> None:
        """Fit what `before` leaves over."""
        if len(task.train) < _FEWEST_TRAINING_WINDOWS or len(task.validation) < 2:
            return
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

        least = errors([self.weight.zero_()] * len(solvers))
        for features in self.candidates:
            if Features.LEVEL in features and not levels:
                continue
            weights = {p: [solve(features, p) for solve in solvers] for p in _PENALTIES}
            tried = {penalty: errors(weight) for penalty, weight in weights.items()}
            penalty = min(tried, key=lambda penalty: tried[penalty].sum().item())
            if _is_clear_gain(least - tried[penalty]):
                self.choice, least = RidgeChoice(features, penalty), tried[penalty]
                self.weight.copy_(weights[penalty][-1])

    def refit(self, task: Task, before: Forecast) -> None:
        if self.choice:
            self.weight.copy_(self._solver(task.windows, task.train, before)(*self.choice))

    def _design(self, batch: Batch) -> Tensor:
        return torch.cat([values for _, values in self.features(batch)], dim=2)

    def _examples(
        self, windows: Windows, origins: Tensor, before: Forecast
    ) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in windows.chunks(origins):
            batch = windows.gather(chunk)
            residual = (windows.actual(chunk) - before(chunk, batch)).transpose(1, 2)
            grouped = residual.reshape(len(chunk), len(self.weight), -1).transpose(0, 1)
            yield self._design(batch), grouped

    def _solver(
        self, windows: Windows, origins: Tensor, before: Forecast
    ) -> Callable[[Features, float], Tensor]:
        groups, width, outputs = self.weight.shape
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

        def solve(features: Features, penalty: float) -> Tensor:
            used = [i for i, kind in enumerate(self._kinds) if kind in features]
            system = gram[:, used][:, :, used]
            system.diagonal(dim1=1, dim2=2).add_(penalty)
            weight = torch.zeros_like(moment)
            weight[:, used] = torch.cholesky_solve(moment[:, used], torch.linalg.cholesky(system))
            weight = (weight * inverse_size).float()
            return weight.unflatten(0, (groups, systems)).transpose(1, 2).flatten(2)

        return solve


class OwnWindow(RidgeStage):
    """Each target from its own window and the calendar."""

    candidates = (
        Features.RECENT,
        Features.RECENT | Features.OLDER,
        Features.RECENT | Features.OLDER | Features.CALENDAR,
        Features.RECENT | Features.OLDER | Features.CALENDAR | Features.LEVEL,
    )

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__(layout, groups=layout.targets)

    def features(self, batch: Batch) -> list[tuple[Features, Tensor]]:
        own = batch.past[-_MOST_OWN_LAGS:, :, : self.layout.targets].permute(2, 1, 0)
        changes = own[..., :-1] - own[..., -1:]
        return [
            (Features.OLDER, changes[..., :-_RECENT_LAGS]),
            (Features.RECENT, changes[..., -_RECENT_LAGS:]),
            (Features.LEVEL, own.mean(dim=2, keepdim=True)),
            (Features.CALENDAR, _calendar(batch, self.layout).expand(len(own), -1, -1)),
        ]


class AllColumns(RidgeStage):
    """All targets from the latest rows of every column, and from what is known ahead."""

    _CHANGES = Features.RECENT | Features.KNOWN
    _LEVELS = _CHANGES | Features.LEVEL | Features.CALENDAR
    candidates = (_CHANGES, _LEVELS, _CHANGES | Features.OLDER, _LEVELS | Features.OLDER)

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__(layout, groups=1)

    def features(self, batch: Batch) -> list[tuple[Features, Tensor]]:
        layout = self.layout
        last = batch.past[-1, :, : layout.readings]
        known = batch.ahead[..., : layout.known] - last[:, None, layout.readings - layout.known :]
        kinds = [
            (Features.LEVEL, last),
            (Features.CALENDAR, _calendar(batch, layout)),
            (Features.KNOWN, known.flatten(1)),
        ]
        for start, stop in ((0, layout.own), (layout.own, layout.readings)):
            lags = _MOST_LAG_FEATURES // max(1, stop - start)
            changes = (batch.past[-lags - 1 : -1, :, start:stop] - last[:, start:stop]).transpose(
                0, 1
            )
            kinds.append((Features.OLDER, changes[:, :-_RECENT_LAGS].flatten(1)))
            kinds.append((Features.RECENT, changes[:, -_RECENT_LAGS:].flatten(1)))
        return [(kind, values[None]) for kind, values in kinds]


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
                yield earlier, spread_out(later, _MOST_WINDOWS_PER_FOLD)
    yield task.train, task.validation


def _is_clear_gain(gains: Tensor) -> bool:
    """Whether the mean gain is more than its standard error."""
    # Neighbouring windows overlap, so only long blocks of them vary independently.
    blocks = torch.stack([block.mean() for block in gains.tensor_split(min(_BLOCKS, len(gains)))])
    return bool(blocks.mean() > blocks.std() / len(blocks) ** 0.5)


def _fully_read(windows: Windows, origins: Tensor) -> Tensor:
    read = [windows.actual(chunk).isfinite().flatten(1).all(1) for chunk in windows.chunks(origins)]
    return origins[torch.cat(read)]


def _calendar(batch: Batch, layout: WindowLayout) -> Tensor:
    """The calendar of the first step, which settles that of the rest, and a constant."""
    return nn.functional.pad(batch.ahead[:, 0, layout.known :], (0, 1), value=1.0)
