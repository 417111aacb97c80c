"""What every backend is asked to compute: one clockwork layer, in one or both directions."""

from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

Cell = Literal["lstm", "gru", "tanh", "relu"]  # the GRU takes only periods of 1


class LayerConfig(NamedTuple):
    """The part of a layer that never changes between calls."""

    cell: Cell
    periods: tuple[int, ...]
    group_sizes: tuple[int, ...]
    hold: bool
    bias: bool
    directions: int

    @property
    def hidden_size(self) -> int:
        return sum(self.group_sizes)

    @property
    def dense(self) -> bool:
        """Whether it is torch's own layer."""
        return max(self.periods) == 1

    @property
    def bands(self) -> dict[int, list[int]]:
        """The groups of each period, slowest first. A band's units fire together."""
        return {
            period: [group for group, own in enumerate(self.periods) if own == period]
            for period in sorted(set(self.periods), reverse=True)
        }


#: The classes whose values the kernels can read from memory.
IN_MEMORY = frozenset({Tensor, Parameter, NoneType})


class Call(NamedTuple):
    """The arguments of one layer. Tensors may have any strides."""

    config: LayerConfig
    input: Tensor  # (steps, batch, inputs), or packed rows (total, inputs)
    batch_sizes: Tensor | None  # packed rows only: (steps,) int64 on the CPU
    h0: Tensor | None  # (directions, batch, hidden); None is a zero state
    c0: Tensor | None  # given with h0 for the LSTM cell, otherwise None
    weights: Sequence[Tensor]  # per direction: weight_ih, weight_hh[, bias_ih, bias_hh]
    clock: int

    @property
    def batch(self) -> int:
        return self.input.shape[1] if self.batch_sizes is None else int(self.batch_sizes[0])

    @property
    def layers(self) -> int:
        """Above 1 if the weights and states are a stack's, which only the CPU kernels take."""
        return len(self.weights) // (self.config.directions * (4 if self.config.bias else 2))

    @property
    def operands(self) -> tuple[Any, ...]:
        """What has a gradient: the input, h0, c0 and the weights."""
        return (self.input, self.h0, self.c0, *self.weights)

    def detached(self, dtype: torch.dtype | None = None) -> "Call":
        """The same call apart from any graph, and in `dtype` if one is given."""
        operands: list[Any] = [
            t if t is None else t.detach().to(dtype or t.dtype) for t in self.operands
        ]
        input, h0, c0, *weights = operands
        return self._replace(input=input, h0=h0, c0=c0, weights=weights)


class Timing(NamedTuple):
    """Takes the place of a call's clock where its rows or directions do not keep one time."""

    clocks: Tensor  # (batch,), or 0-d for all rows
    resets: Tensor | None = None  # (steps, batch): the row starts afresh before this step
    align_end: bool = False  # every group fires on each row's last step; excludes the other two


class Result(NamedTuple):
    """What a layer returns, each a new contiguous tensor."""

    output: Tensor  # like the input, with directions * hidden columns
    h_n: Tensor  # (directions, batch, hidden)
    c_n: Tensor | None  # None unless the cell is the LSTM


class GradOutputs(NamedTuple):
    """Gradients of a `Result`. None stands for zeros."""

    output: Tensor | None
    h_n: Tensor | None
    c_n: Tensor | None


class NeedsInputGrad(NamedTuple):
    """Which gradients are wanted."""

    input: bool
    state: bool
    weights: bool

    @classmethod
    def of_operands(cls, wanted: Sequence[bool]) -> "NeedsInputGrad":
        """From a flag for each of the input, h0, c0 and the weights."""
        return cls(wanted[0], wanted[1] or wanted[2], any(wanted[3:]))


class Gradients(NamedTuple):
    """Gradients of a `Call`, each a new contiguous tensor; None or empty where not wanted."""

    input: Tensor | None
    h0: Tensor | None
    c0: Tensor | None
    weights: Sequence[Tensor]


class Kernels(Protocol):
    """The compiled passes of one kind of device. They know nothing of autograd."""

    def forward(self, call: Call, save: bool) -> tuple[Result, Tensor | None]:
        """Return the result and, if `save`, the flat reserve that `backward` reads."""

    def backward(
        self,
        call: Call,
        reserve: Tensor,
        grad_outputs: GradOutputs,
        needs_input_grad: NeedsInputGrad,
    ) -> Gradients:
        """Differentiate `forward`, leaving `reserve` as it is."""

    def empty_reserve(self, call: Call) -> Tensor:
        """Allocate the reserve. Unless rows are packed, it reads no value and not the clock,
        and works on symbolic sizes, so that fake kernels can call it."""
