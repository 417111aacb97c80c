"""The default model: a blend of the linear path and an ensemble of CWTLSTMs that it guides."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import WindowLayout, Windows, spread_out
from cwt_ext.forecast.models.base import Model, Task
from cwt_ext.forecast.models.linear import Linear, block_means
from cwt_ext.forecast.models.naive import Persistence
from cwt_ext.forecast.models.network import Ensemble, LastState
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import best_epoch, train
from cwt_ext.nn import CWTLSTM

_SAMPLED_WINDOWS = 4_096
_SMALLEST_SCALE = 1e-6
_HUBER_DELTA = 1.5
_FIRST_TRUST = 0.75
_CLOSE_ENOUGH_TO_CORRECT = 0.25
_RESAMPLES = 200
_FEW_ORIGINS = 10


class Recurrent(Model):
    """Another recurrent model is a subclass with another `encoder`."""

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__(settings, layout)
        self.linear = Linear(settings, layout) if settings.linear else None
        self.inputs = layout.channels + settings.linear * layout.own  # of an encoder
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = Ensemble(layout, self.encoder, settings.members, settings.linear)
        device = settings.torch_device
        self.network.to(device).eval()
        self.error_scale = torch.ones(layout.targets, device=device)  # of the linear path
        self.from_last = torch.zeros(layout.own, device=device)  # 1: members give the change
        trust = _FIRST_TRUST if settings.linear else 1.0
        self.trust = torch.full((settings.members,), trust / settings.members, device=device)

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

    def fit(self, task: Task) -> None:
        validation = spread_out(task.validation, _SAMPLED_WINDOWS)
        if self.linear:
            self.linear.fit(task)
            self.choices["linear"] = self.linear.choices
            self._measure_scales(
                self.linear, task.windows, spread_out(task.train, _SAMPLED_WINDOWS)
            )
        objective = _Objective(self, task.windows)
        self.history = train(
            objective, task.train, validation, self.settings, task.progress, task.run
        )
        self.choices["epoch"] = best_epoch(self.history)
        if self.linear:
            self._choose_trust(objective, validation)
            self.choices["trust"] = self.trust.tolist()

    def update(self, task: Task) -> None:
        if self.linear:
            self.linear.update(task)
        if self.trust.any():
            settings = replace(self.settings, epochs=max(1, self.choices["epoch"] // 4))
            objective = _Objective(self, task.windows)
            train(objective, task.train, None, settings, task.progress, task.run)

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        base, corrections = self.parts(windows, origins)
        return base + self.error_scale * torch.tensordot(self.trust, corrections, dims=1)

    def parts(self, windows: Windows, origins: Tensor) -> tuple[Tensor | float, Tensor]:
        """The linear path's forecast, and each member's correction in units of `error_scale`."""
        batch = windows.gather(origins)
        linear = None
        if self.linear and self.network.training:
            linear = self.linear.main(batch)
        elif self.linear:  # these rows may be unlike the training rows
            linear = self.linear(batch)
        # Only the networks: the linear path carries the level, which needs all its digits.
        reduced = self.network.training and self.settings.precision == "bfloat16"
        with torch.autocast(origins.device.type, torch.bfloat16) if reduced else nullcontext():
            outputs = self.network(batch, linear).float()
        if linear is None:
            return 0.0, outputs
        if self.layout.own:
            last = batch.past[-1, :, None, : self.layout.own]
            outputs = outputs + (last - linear) * (self.from_last / self.error_scale)
        return linear, outputs

    def tensors(self) -> dict[str, Tensor]:
        return self._modules().state_dict()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._modules().load_state_dict(tensors)
        if self.linear:
            self.linear.adopt(self.choices["linear"])

    def _modules(self) -> nn.Module:
        modules = nn.ModuleDict({"network": self.network})
        for name in ("error_scale", "from_last", "trust"):
            modules.register_buffer(name, getattr(self, name))
        if self.linear:
            modules["linear"] = self.linear.weights
        return modules

    def _measure_scales(self, linear: Linear, windows: Windows, origins: Tensor) -> None:
        def rmse(model: Model) -> Tensor:
            errors = windows.actual(origins) - model.predict(windows, origins)
            return errors.square().nanmean(dim=(0, 1)).sqrt().nan_to_num(1.0)

        self.network.measure(map(windows.gather, windows.chunks(origins)))
        self.error_scale.copy_(rmse(linear).clamp(min=_SMALLEST_SCALE))
        if self.layout.own:
            # The change from the last reading is easier to learn than the linear path's error,
            # and gives a second opinion. But on smooth series no network comes near that path.
            share = self.error_scale / rmse(Persistence(self.settings, self.layout))
            self.from_last.copy_(share > _CLOSE_ENOUGH_TO_CORRECT)

    @torch.no_grad()
    def _choose_trust(self, objective: "_Objective", origins: Tensor) -> None:
        """Weigh the two kinds of member against the linear path, which gets the rest.

        The best weights for a short validation period are partly luck, so this takes the mean
        of the best for many reweightings of its blocks. The epoch was chosen there too, so the
        networks must gain more, and get less, the fewer the horizons that show it.
        """
        relative = torch.tensor(self.network.relative, device=origins.device)
        kinds = torch.stack([kind / kind.sum() for kind in (~relative, relative) if kind.any()])
        shares = torch.linspace(0, 1, 5, device=origins.device)
        mixes = torch.cartesian_prod(*[shares] * len(kinds)).view(-1, len(kinds))
        options = mixes[mixes.sum(dim=1) <= 1] @ kinds
        handicap = 2 * self.layout.steps / len(origins) * options.sum(dim=1)
        blocks = block_means(objective.losses(options, origins)) * (1 + handicap)
        weights = np.random.default_rng(0).exponential(size=(_RESAMPLES, len(blocks)))
        best = (blocks.new_tensor(weights) @ blocks).argmin(dim=1)
        self.trust.copy_(options[best].mean(dim=0) * len(origins) / (len(origins) + _FEW_ORIGINS))


class _Objective:
    """Errors in units of `error_scale`, so that the linear path alone scores about 1."""

    def __init__(self, model: Recurrent, windows: Windows) -> None:
        self.model, self.windows = model, windows
        self.network: nn.Module = model.network

    def loss(self, origins: Tensor) -> Tensor:
        """Each member is trained as if it were alone, which keeps them different."""
        wanted, read, corrections = self._compare(origins)
        given, wanted = corrections * read, wanted.expand_as(corrections)
        return nn.functional.huber_loss(given, wanted, delta=_HUBER_DELTA) * (2 * len(origins))

    def validation_loss(self, origins: Tensor) -> Tensor:
        return self.losses(self.model.trust[None], origins).sum()

    def losses(self, trusts: Tensor, origins: Tensor) -> Tensor:
        """The blend's mean squared error at each origin, for each row of `trusts`."""
        losses = []
        for chunk in self.windows.chunks(origins):
            wanted, read, corrections = self._compare(chunk)
            errors = torch.tensordot(trusts, corrections, dims=1) * read - wanted
            losses.append(errors.square().mean(dim=(2, 3)).T)
        return torch.cat(losses)

    def _compare(self, origins: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        base, corrections = self.model.parts(self.windows, origins)
        wanted = (self.windows.actual(origins) - base) / self.model.error_scale
        return wanted.nan_to_num(), ~wanted.isnan(), corrections
