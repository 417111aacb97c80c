"""The default model: a blend of the linear path and an ensemble of CWTLSTMs that it guides."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import Memo, WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Precomputed, Task, TorchModel
from cwt_ext.forecast.models.linear import Linear
from cwt_ext.forecast.models.network import Ensemble, LastState, at_steps
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import best_epoch, train
from cwt_ext.nn import CWTLSTM

_SAMPLED_WINDOWS = 4_096
_MOST_TRAINING_WINDOWS = 65_536
_SMALLEST_SCALE = 1e-6
_HUBER_DELTA = 1.5
_TRAINED_STEPS = 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_FIRST_SHARE = 0.75
_CLOSE_ENOUGH_TO_CORRECT = 0.25
_FEW_ORIGINS = 10
_FEW_HORIZONS = 5  # of validation origins: on fewer, the networks would win the blend by luck
_PRIOR_ORIGINS = 64  # the belief that the linear path needs no correction is worth this many


class Recurrent(TorchModel):
    """Another recurrent model is a subclass with another `encoder`."""

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__(settings, layout)
        self.linear = Linear(settings, layout) if settings.linear else None
        self.inputs = layout.channels + settings.linear * layout.own  # of an encoder
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = Ensemble(layout, self.encoder, settings.members, settings.linear)
        self.error_scale = nn.Buffer(torch.ones(layout.targets))  # of the linear path
        self.from_last = nn.Buffer(torch.zeros(layout.own))  # 1: members give the change
        share = _FIRST_SHARE if settings.linear else 1.0
        self.blend_weights = nn.Buffer(torch.full((settings.members,), share / settings.members))
        self.to(settings.torch_device).eval()

    def encoder(self) -> nn.Module:
        """One member's encoder: (window, origins, `inputs`) to (origins, its `width`)."""
        settings = self.settings
        layer = CWTLSTM(
            self.inputs,
            settings.hidden,
            periods=settings.periods,
            dormant=settings.dormant,
        )
        return LastState(layer, self.layout.window)

    @property
    def choices(self) -> dict[str, Any]:
        chosen: dict[str, Any] = {"epoch": best_epoch(self.history) if self.history else 0}
        if self.linear:
            chosen |= {"linear": self.linear.choices, "blend_weights": self.blend_weights.tolist()}
        return chosen

    def forward(self, windows: Windows, origins: Tensor) -> Tensor:
        linear = self.linear(windows, origins) if self.linear else None
        if linear is not None and not self.blend_weights.any():
            return linear
        forecasts, first = [], 0
        for chunk in windows.chunks(origins):
            base = None if linear is None else linear[first : (first := first + len(chunk))]
            blend = torch.tensordot(self.blend_weights, self.corrections(windows, chunk, base), 1)
            forecasts.append(self.error_scale * blend + (0 if base is None else base))
        return torch.cat(forecasts)

    def fit(self, task: Task) -> None:
        task = _with_memo(task)
        validation = spread_out(task.validation, _SAMPLED_WINDOWS)
        if self.linear:
            self.linear.fit(task)
            if min(len(task.train), len(validation)) < max(
                _FEW_ORIGINS, _FEW_HORIZONS * self.layout.steps
            ):
                self.blend_weights.zero_()
                return
        objective = _Objective(self, task.windows, task.train, validation)
        if objective.linear:
            self._measure_scales(objective.linear, task.windows, objective.train)
        self.history = train(
            objective, objective.train, validation, self.settings, task.progress, task.run
        )
        if self.linear:
            self._choose_blend(objective, validation)

    def update(self, task: Task) -> None:
        task = _with_memo(task)
        if self.linear:
            self.linear.update(task)
        if self.blend_weights.any():
            settings = replace(self.settings, epochs=max(1, best_epoch(self.history) // 4))
            objective = _Objective(self, task.windows, task.train, task.train[:0])
            train(objective, objective.train, None, settings, task.progress, task.run)

    def corrections(
        self, windows: Windows, origins: Tensor, linear: Tensor | None, steps: Tensor | None = None
    ) -> Tensor:
        """Each member's correction of the linear path's forecast, in units of `error_scale`."""
        batch = windows.gather(origins)
        # Only the networks: the linear path carries the level, which needs all its digits.
        reduced = self.network.training and self.settings.precision == "bfloat16"
        with torch.autocast(origins.device.type, torch.bfloat16) if reduced else nullcontext():
            outputs = self.network(batch, linear, steps).float()
        if linear is None or not self.layout.own:
            return outputs
        last = batch.past[-1, :, None, : self.layout.own]
        return outputs + (last - at_steps(linear, steps)) * (self.from_last / self.error_scale)

    def restore(self, tensors: dict[str, Tensor], choices: dict[str, Any]) -> None:
        self.load_state_dict(tensors)
        if self.linear:
            self.linear.restore(self.linear.state_dict(), choices["linear"])

    def _measure_scales(self, linear: Precomputed, windows: Windows, origins: Tensor) -> None:
        origins = spread_out(origins, _SAMPLED_WINDOWS)

        def rmse(forecast: Tensor) -> Tensor:
            errors = windows.actual(origins) - forecast
            return errors.square().nanmean(dim=(0, 1)).sqrt().nan_to_num(1.0)

        self.network.measure(map(windows.gather, windows.chunks(origins)))
        self.error_scale.copy_(rmse(linear(origins)).clamp(min=_SMALLEST_SCALE))
        if self.layout.own:
            # The change from the last reading is easier to learn than the linear path's error,
            # and gives a second opinion. But on smooth series no network comes near that path.
            share = self.error_scale / rmse(windows.latest[origins, None])
            self.from_last.copy_(share > _CLOSE_ENOUGH_TO_CORRECT)

    @torch.no_grad()
    def _choose_blend(self, objective: "_Objective", origins: Tensor) -> None:
        """Weigh the two kinds of member against the linear path, which gets the rest.

        The same origins chose the epoch, so the best weights flatter the networks. They shrink
        as a ridge regression's would: the fewer the origins and the noisier, the more.
        """
        relative = torch.tensor(self.network.relative, device=origins.device)
        kinds = torch.stack([kind / kind.sum() for kind in (~relative, relative) if kind.any()])
        tenths = torch.cartesian_prod(*[torch.arange(11)] * len(kinds)).view(-1, len(kinds))
        options = tenths[tenths.sum(dim=1) <= 10].to(kinds) / 10 @ kinds
        losses = objective.losses(options, origins)
        unexplained = (losses.min() / losses[0]).nan_to_num()  # the first has no networks
        shrinkage = len(origins) / (len(origins) + _PRIOR_ORIGINS * unexplained)
        self.blend_weights.copy_(shrinkage * options[losses.argmin()])


def _with_memo(task: Task) -> Task:
    """The linear path and the networks then share one run of the structural forecast."""
    return replace(task, windows=replace(task.windows, memo=Memo()))


class _Objective:
    """Errors in units of `error_scale`, so that the linear path alone scores about 1."""

    def __init__(
        self, model: Recurrent, windows: Windows, train: Tensor, validation: Tensor
    ) -> None:
        self.model, self.windows = model, windows
        self.train, self.linear = train, None
        if model.linear:
            self.train = spread_out(train, _MOST_TRAINING_WINDOWS)
            origins = torch.cat([self.train, validation])
            self.linear = Precomputed(windows, origins, model.linear(windows, origins))
        self.network: nn.Module = model.network

    def loss(self, origins: Tensor) -> Tensor:
        """Each member is trained as if it were alone, which keeps them different."""
        wanted, read, corrections = self._compare(origins, self._trained_steps(origins))
        given, wanted = corrections * read, wanted.expand_as(corrections)
        return nn.functional.huber_loss(given, wanted, delta=_HUBER_DELTA) * (2 * len(origins))

    def validation_loss(self, origins: Tensor) -> Tensor:
        return self.losses(self.model.blend_weights[None], origins)[0]

    def losses(self, blends: Tensor, origins: Tensor) -> Tensor:
        """The blend's mean squared error for each row of `blends`, summed over `origins`."""
        losses = []
        for chunk in self.windows.chunks(origins):
            wanted, read, corrections = self._compare(chunk)
            errors = torch.tensordot(blends, corrections, dims=1) * read - wanted
            losses.append(errors.square().mean(dim=(2, 3)).sum(dim=1))
        return torch.stack(losses).sum(dim=0)

    def _trained_steps(self, origins: Tensor) -> Tensor | None:
        """Decoding every step would be most of the work, and neighbours teach much the same.

        Each origin has its own, evenly spaced from an offset that locks onto no season. A bare
        network trains as in the papers.
        """
        steps = self.model.layout.steps
        if steps <= _TRAINED_STEPS or not self.linear:
            return None
        offsets = (origins.double() * _GOLDEN_RATIO % 1 * steps).long()
        spaced = steps * torch.arange(_TRAINED_STEPS, device=origins.device)
        return (offsets[:, None] + spaced) // _TRAINED_STEPS

    def _compare(self, origins: Tensor, steps: Tensor | None = None) -> tuple[Tensor, ...]:
        base = self.linear(origins) if self.linear else None
        corrections = self.model.corrections(self.windows, origins, base, steps)
        wanted = self.windows.actual(origins) - (0 if base is None else base)
        wanted = at_steps(wanted, steps) / self.model.error_scale
        return wanted.nan_to_num(), ~wanted.isnan(), corrections
