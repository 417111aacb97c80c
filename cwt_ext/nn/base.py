"""What the two layers share: parameters, layouts, stacking and the clock."""

import math
from collections.abc import Iterable, Sequence
from operator import index, itemgetter
from typing import Any, Literal, get_args, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from cwt_ext.backends.selection import Backend
from cwt_ext.backends.types import Call, Cell, LayerConfig, Result
from cwt_ext.nn import arguments, inputs
from cwt_ext.nn.clock import (
    MAX_TIME,
    Clock,
    checked_clock,
    is_traced,
    mark_mid_cycle,
    refuse_continuation,
)
from cwt_ext.ops.library import clock_tensor
from cwt_ext.ops.route import Route, route_for, run_layer

Dormancy = Literal["reset", "hold"]
Device = torch.device | str | int | None


class ClockworkBase(nn.Module):
    """A stack of clockwork layers with any cell. Subclasses give it torch's signatures."""

    proj_size = 0

    def __init__(
        self,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        device: Device,
        dtype: torch.dtype | None,
        periods: Iterable[int],
        group_sizes: Iterable[int] | None,
        dormant: Dormancy,
        backend: Backend,
    ) -> None:
        super().__init__()
        arguments.check_size("input_size", input_size)
        arguments.check_size("hidden_size", hidden_size)
        num_layers = index(num_layers)  # torch takes a NumPy integer for this one alone
        arguments.check_size("num_layers", num_layers)
        arguments.check_flag("bias", bias)
        arguments.check_flag("batch_first", batch_first)
        arguments.check_dropout(dropout, num_layers)
        arguments.check_choice("dormant", dormant, get_args(Dormancy))
        arguments.check_choice("backend", backend, get_args(Backend))
        periods, group_sizes = arguments.split_groups(hidden_size, periods, group_sizes)
        directions = 2 if bidirectional else 1

        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = float(dropout)
        self.bidirectional = bidirectional
        self.backend = backend
        self.layer_config = LayerConfig(
            cell, periods, group_sizes, dormant == "hold", bias, directions
        )
        self._cycle = math.lcm(*periods)

        rows = hidden_size * (4 if cell == "lstm" else 1)
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            width = directions * hidden_size if layer else input_size
            shapes: dict[str, tuple[int, ...]]
            shapes = {"weight_ih": (rows, width), "weight_hh": (rows, hidden_size)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            for suffix in ("", "_reverse")[:directions]:
                names = [f"{kind}_l{layer}{suffix}" for kind in shapes]
                for name, shape in zip(names, shapes.values(), strict=True):
                    setattr(
                        self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                    )
                self._all_weights.append(names)
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self._pick_weights = itemgetter(*self._flat_weights_names)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "design" in state:  # as 0.1.0 pickled it
            state["layer_config"] = state.pop("design")
        super().__setstate__(state)

    @property
    def design(self) -> LayerConfig:
        """What `auto_backend` takes to answer for this layer."""
        return self.layer_config

    @property
    def periods(self) -> tuple[int, ...]:
        return self.layer_config.periods

    @property
    def group_sizes(self) -> tuple[int, ...]:
        return self.layer_config.group_sizes

    @property
    def dormant(self) -> Dormancy:
        return "hold" if self.layer_config.hold else "reset"

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The weights of each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Do nothing: the weights are read afresh on every call, wherever they lie."""

    def extra_repr(self) -> str:
        defaults = {
            "num_layers": 1,
            "nonlinearity": "tanh",
            "bias": True,
            "batch_first": False,
            "dropout": 0,
            "bidirectional": False,
            "periods": None,
            "group_sizes": arguments.split_groups(self.hidden_size, self.periods, None)[1],
            "dormant": "reset" if self.layer_config.cell == "lstm" else "hold",
            "backend": "auto",
        }
        changed = [name for name, value in defaults.items() if getattr(self, name, value) != value]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{options}"

    def _run(
        self, input: Tensor | PackedSequence, h: Tensor | None, c: Tensor | None, clock: Any
    ) -> tuple[Any, Tensor, Any, Clock | None]:
        """Return the output, the final h and c, and the clock that continues them.

        A streaming step spends about as long here as in the kernels, so the usual case makes
        few calls, and whatever is rare or an error is decided out of line.
        """
        batch_sizes, unbatched = None, False
        if isinstance(input, PackedSequence):
            x, batch_sizes = input.data, input.batch_sizes
            steps, batch, width = inputs.packed_shape(input)
        else:
            x = input
            if not isinstance(x, Tensor) or x.dim() != 3:
                x, h, c = inputs.add_batch(x, h, c)
                unbatched = True
            elif self.batch_first:
                x = x.transpose(0, 1)
            steps, batch, width = x.shape

        route = route_for(x)
        weights = self._weights(route)
        like, dtype, device = weights[0], x.dtype, x.device
        if width != self.input_size or steps == 0 or dtype != like.dtype or device != like.device:
            inputs.check_input(x, steps, self.input_size, like)
        if h is not None:
            shape = (len(self._all_weights), batch, self.hidden_size)
            if h.shape != shape or h.dtype != dtype or h.device != device:
                inputs.check_state("h0", h, shape, like)
            if c is not None and (c.shape != shape or c.dtype != dtype or c.device != device):
                inputs.check_state("c0", c, shape, like)

        if clock is None:
            clock = 0
            if h is not None and self._cycle > 1:
                refuse_continuation(h, c, self, steps, max(self.periods))
        elif route != "eager" or type(clock) is not int or not 0 <= clock < MAX_TIME:
            clock = checked_clock(clock, keep_tensor=route == "operator")

        if isinstance(input, PackedSequence):
            h, c = _reorder(h, input.sorted_indices), _reorder(c, input.sorted_indices)
        call = Call(self.layer_config, x, batch_sizes, h, c, weights, clock)
        if self.num_layers == 1:
            y, h, c = run_layer(call, self.backend, route)
        else:
            y, h, c = self._run_stack(call, route)

        output: Tensor | PackedSequence = y
        clock = clock + steps  # never in place: a tensor clock belongs to the caller
        if isinstance(input, PackedSequence):
            output = PackedSequence(y, *input[1:])
            h, c = _reorder(h, input.unsorted_indices), _reorder(c, input.unsorted_indices)
            if torch.compiler.is_compiling() or len(y) != steps * batch:
                clock = None
        elif unbatched:
            output, h, c = y.squeeze(1), h.squeeze(1), None if c is None else c.squeeze(1)
        elif self.batch_first:
            output = y.transpose(0, 1)

        if route == "eager":
            if clock is None or clock % self._cycle:
                mark_mid_cycle(h, self)
        elif is_traced(h):
            # An int would be a constant of the next call's graph.
            clock = None if clock is None else clock_tensor(clock)
        elif clock is None or (isinstance(clock, int) and clock % self._cycle):
            mark_mid_cycle(h, self)
        return output, h, c, clock

    def _run_stack(self, call: Call, route: Route) -> Result:
        config, x, batch_sizes, h0, c0, weights, clock = call
        count = len(weights) // self.num_layers
        h_n, c_n = [], []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                x = _dropout(x, self.dropout, route)
            own = slice(layer * config.directions, (layer + 1) * config.directions)
            h, c = None if h0 is None else h0[own], None if c0 is None else c0[own]
            own_weights = weights[layer * count : (layer + 1) * count]
            call = Call(config, x, batch_sizes, h, c, own_weights, clock)
            x, h, c = run_layer(call, self.backend, route)
            h_n.append(h)
            if c is not None:
                c_n.append(c)
        return Result(x, torch.cat(h_n), torch.cat(c_n) if c_n else None)

    def _weights(self, route: Route) -> Sequence[Tensor]:
        if route == "eager":
            try:
                return self._pick_weights(self._parameters)
            except KeyError:
                pass  # parametrized and pruned weights are attributes, not parameters
        return [getattr(self, name) for name in self._flat_weights_names]


def _dropout(x: Tensor, share: float, route: Route) -> Tensor:
    if route != "eager" or not x.is_cpu or share == 1:
        return nn.functional.dropout(x, share)
    # The same mask from the same draws, in half the time: torch's CPU dropout can take as long as
    # the layers on either side of it.
    kept = torch.rand_like(x, dtype=torch.float64).lt_(1 - share)
    return x * kept.to(x.dtype).div_(1 - share)


@overload
def _reorder(state: Tensor, rows: Tensor | None) -> Tensor: ...
@overload
def _reorder(state: None, rows: Tensor | None) -> None: ...
def _reorder(state: Tensor | None, rows: Tensor | None) -> Tensor | None:
    return state if state is None or rows is None else state.index_select(1, rows)
