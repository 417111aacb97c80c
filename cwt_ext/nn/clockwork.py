"""The clockwork layers, with the interfaces of `nn.LSTM` and `nn.RNN`."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cwt_ext.backends.selection import Backend
from cwt_ext.nn import arguments
from cwt_ext.nn.base import Alignment, ClockworkBase, Device, Dormancy
from cwt_ext.nn.clock import Clock, missing_clock, refuse_alignment
from cwt_ext.nn.inputs import split_state
from cwt_ext.nn.state import State


class CWTLSTM(ClockworkBase):
    """The Clockwork Triggered LSTM, with the arguments and parameters of `nn.LSTM`.

    The hidden units form one group per entry of `periods`. A group is computed only on steps
    that are multiples of its period, and reads only groups that are at least as slow.

    Args:
        periods: The period of each group. With all periods 1 the layer is `nn.LSTM`.
        group_sizes: The units in each group; by default as even as they can be.
        dormant: Between firings a group's state is zero ("reset") or kept ("hold").
        align: Whether the clock counts from a sequence's "start", or is set so that every group
            fires on the last step of each row and direction ("end").
        backend: "native" (the compiled kernels), "stock" (torch's own LSTM per period),
            "reference" (a plain loop), or "auto" for the fastest that can run.
    """

    mode = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        periods: Iterable[int] = (1, 2, 1),
        group_sizes: Iterable[int] | None = None,
        dormant: Dormancy = "reset",
        align: Alignment = "start",
        backend: Backend = "auto",
    ) -> None:
        if proj_size != 0:
            raise ValueError(
                f"proj_size must be 0, got {proj_size}: a projection mixes all groups, "
                "so none could sleep"
            )
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(
            "lstm", *shared, device, dtype, periods, group_sizes, dormant, align, backend
        )

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        *,
        clock: Clock | None = None,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, State]:
        """Return the output, laid out like `input`, and the state `(h_n, c_n)`.

        Passing that state back continues the sequence exactly. A bare `(h0, c0)` starts a new
        one, unless `clock` gives the steps already consumed, for all rows or for each.
        Where the (steps, batch) mask `resets` is true, that row starts afresh before the step.
        """
        h, c = split_state(hx, pair=True)
        if clock is None and isinstance(hx, State):
            clock = hx.clock
            if clock is None and self._cycle > 1:
                raise (
                    missing_clock() if self.align == "start" else refuse_alignment("it got a State")
                )
        output, h, c, clock = self._run(input, h, c, clock, resets)
        return output, State((h, c), clock)


class ClockworkRNN(ClockworkBase):
    """The Clockwork RNN of Koutník et al., with the arguments and parameters of `nn.RNN`.

    Dormant groups hold their state. `periods`, `group_sizes`, `align` and `backend` are as in
    `CWTLSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        periods: Iterable[int] = (1, 2, 4, 8),
        group_sizes: Iterable[int] | None = None,
        align: Alignment = "start",
        backend: Backend = "auto",
    ) -> None:
        arguments.check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        shared = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(
            nonlinearity, *shared, device, dtype, periods, group_sizes, "hold", align, backend
        )
        self.nonlinearity = nonlinearity
        self.mode = f"RNN_{nonlinearity.upper()}"

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        clock: Clock | None = None,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, Tensor]:
        """Return the output, laid out like `input`, and `h_n`.

        `hx` starts a new sequence, unless `clock` gives the number of steps already consumed.
        `clock` and `resets` are as in `CWTLSTM`.
        """
        return self._run(input, *split_state(hx, pair=False), clock, resets)[:2]
