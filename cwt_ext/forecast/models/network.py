"""An ensemble of small recurrent networks, trained side by side as one module."""

import math
from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor, nn

from cwt_ext.backends import fixed_choice
from cwt_ext.forecast.data.windows import Batch, WindowLayout
from cwt_ext.nn import CWTLSTM

_LIMIT = 6.0  # on inputs, in standard deviations
_DECODER_WIDTH = 64
_SEASONS_SHOWN = 2
_KNOWN_MEMORIES = (3, 12)  # rows
_SMALLEST_STD = 1e-5


class LastState(nn.Module):
    """An encoder: (window, origins, channels) to (origins, width)."""

    def __init__(self, layer: CWTLSTM, window: int) -> None:
        super().__init__()
        self.layer = layer
        self.width = layer.hidden_size
        self.clock = closing_clock(layer.periods, window)

    def forward(self, past: Tensor) -> Tensor:
        _, (hidden, _) = self.layer(past, clock=self.clock)
        return hidden[-1]


def closing_clock(periods: tuple[int, ...], window: int) -> int:
    """The clock at which to start a window so that every group fires on its last step."""
    return -window % math.lcm(*periods)


def at_steps(values: Tensor, steps: Tensor | None) -> Tensor:
    """From (..., origins, steps, channels), each origin's `steps`; without them, all."""
    if steps is None:
        return values
    return values.gather(-2, steps[..., None].expand(*values.shape[:-2], -1, values.shape[-1]))


class Dense(nn.Module):
    """A linear layer for each member: (members, rows, inputs) to (members, rows, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows, self.weight)


class Ensemble(nn.Module):
    """Each member encodes the window and gives a number for every step and target.

    A bare member sees the window as it is. One that is `guided` by a linear forecast also sees
    the targets' changes from row to row, and every second one sees readings relative to their
    window's mean: those carry on where a level drifts, and the rest learn what depends on it.
    """

    def __init__(
        self, layout: WindowLayout, encoder: Callable[[], nn.Module], members: int, guided: bool
    ) -> None:
        super().__init__()
        self.layout = layout
        self.relative = [guided and member % 2 == 1 for member in range(members)]
        self.encoders = nn.ModuleList(encoder() for _ in range(members))
        width = cast(int, self.encoders[0].width)
        self.direct = Dense(members, width, layout.steps * layout.targets, 0.0 if guided else 1.0)

        # A decoder, shared by the steps, for what belongs to one step: its calendar and inputs
        # known ahead, the linear forecast, the targets one and two seasons earlier, and what
        # the known inputs were before the step.
        guides = layout.targets + _SEASONS_SHOWN * layout.own
        per_step = layout.ahead + guided * (guides + (len(_KNOWN_MEMORIES) + 1) * layout.known)
        self.decodes = per_step > 0
        if self.decodes:
            self.context = Dense(members, width + layout.readings, _DECODER_WIDTH)
            self.step_inputs = Dense(members, per_step + 1, _DECODER_WIDTH)
            self.step_outputs = Dense(members, _DECODER_WIDTH, layout.targets, gain=0.0)
        leads = torch.tensor(layout.leads)
        seasons = (leads[:, None] - 1) // layout.season + 1 + torch.arange(_SEASONS_SHOWN)
        earlier = layout.window - 1 + leads[:, None] - layout.season * seasons
        self.earlier = nn.Buffer(earlier.clamp(min=0), persistent=False)
        self.known_filters = nn.Buffer(_known_filters(layout, self.earlier[:, 0]), persistent=False)
        self.lead = nn.Buffer(torch.linspace(-1, 1, layout.steps)[:, None], persistent=False)
        self.window_std = nn.Buffer(torch.ones(layout.readings))
        self.change_std = nn.Buffer(torch.ones(layout.own))

    def measure(self, batches: Iterable[Batch]) -> None:
        """Note how far readings stray from their window's mean, and targets from the row before."""
        levels, changes = [], []
        for past, _ in batches:
            levels.append(past[..., : self.layout.readings].var(dim=0, correction=0))
            changes.append(self._changes(past).square().mean(dim=0))
        for size, squares in ((self.window_std, levels), (self.change_std, changes)):
            size.copy_(torch.cat(squares).mean(dim=0).sqrt().clamp(min=_SMALLEST_STD))

    @fixed_choice()  # a fit must repeat, and resume, exactly
    def forward(self, batch: Batch, linear: Tensor | None, steps: Tensor | None = None) -> Tensor:
        """(members, origins, steps, targets), given the linear forecast if it is guided.

        `steps`, (origins, some), are the only ones wanted from each origin.
        """
        layout = self.layout
        views = {view: self._view(batch, linear, view) for view in set(self.relative)}
        seen = [views[view] for view in self.relative]
        encoded = torch.stack([f(view.past) for f, view in zip(self.encoders, seen, strict=True)])
        output = at_steps(self.direct(encoded).unflatten(2, (layout.steps, -1)), steps)
        if not self.decodes:
            return output
        shape = (*output.shape[:3], -1)
        last = torch.stack([view.past[-1, :, : layout.readings] for view in seen])
        context = self.context(torch.cat([encoded, last], dim=2))
        ahead = torch.stack([at_steps(view.ahead, steps) for view in seen]).flatten(1, 2)
        # Smooth, since at a kink rounding would pick the gradient.
        hidden = nn.functional.gelu(self.step_inputs(ahead).view(shape) + context[:, :, None])
        return output + self.step_outputs(hidden.flatten(1, 2)).view(shape)

    def _view(self, batch: Batch, linear: Tensor | None, relative: bool) -> Batch:
        """What an encoder reads, and what the decoder reads at each step."""
        layout = self.layout
        past, ahead = batch
        ahead = torch.cat([ahead, self.lead.expand(len(ahead), -1, -1)], dim=2)
        if linear is None:
            return Batch(past, ahead)
        past = torch.cat([past, self._changes(past) / self.change_std], dim=2)
        known = layout.readings - layout.known
        if relative:
            readings = past[..., : layout.readings]
            mean = readings.mean(dim=0)
            readings.sub_(mean).div_(self.window_std)
            ahead[..., : layout.known].sub_(mean[:, None, known:]).div_(self.window_std[known:])
            if layout.own:
                linear = (linear - mean[:, None, : layout.own]) / self.window_std[: layout.own]
        earlier = past[self.earlier, :, : layout.own].permute(2, 0, 1, 3).flatten(2)
        so_far = past[..., known : layout.readings].transpose(0, 1)
        course = torch.cat([so_far, ahead[:, : layout.horizon, : layout.known]], dim=1)
        before = torch.einsum("sfr,ork->osfk", self.known_filters, course).flatten(2)
        ahead = torch.cat([ahead, linear, earlier, before], dim=2)
        return Batch(past.clamp_(-_LIMIT, _LIMIT), ahead.clamp_(-_LIMIT, _LIMIT))

    def _changes(self, past: Tensor) -> Tensor:
        own = past[..., : self.layout.own]
        return own.diff(dim=0, prepend=own[:1])


def _known_filters(layout: WindowLayout, season_earlier: Tensor) -> Tensor:
    """Weights on the rows of the window and the horizon: (steps, filters, rows).

    A process answers its inputs late, so each step gets their moving averages up to it. It also
    gets their value in the row from which it is shown the target of a season earlier.
    """
    rows = torch.arange(layout.window + layout.horizon)
    age = layout.window - 1 + torch.tensor(layout.leads)[:, None] - rows
    averages = [(-age / memory).where(age >= 0, -math.inf).softmax(1) for memory in _KNOWN_MEMORIES]
    filters = torch.stack([*averages, (rows == season_earlier[:, None]).float()], dim=1)
    return nn.functional.hardshrink(filters, 1e-12)  # subnormal numbers would slow the product
