"""What the two layers share: parameters, layouts, stacking and the clock."""

import math
from collections.abc import Iterable, Sequence
from operator import index, itemgetter
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from cwt_ext._torch_compat import state_dict_metadata
from cwt_ext.backends.selection import Backend
from cwt_ext.backends.types import Call, Cell, LayerConfig, Timing
from cwt_ext.nn import arguments, layout, state_dicts
from cwt_ext.nn.clock import (
    MAX_TIME,
    Clock,
    advanced,
    checked_clock,
    is_marked,
    is_mid_cycle,
    is_traced,
    mark_mid_cycle,
    refuse_alignment,
    refuse_continuation,
)
from cwt_ext.nn.deferred_init import DeferredInit
from cwt_ext.ops import shortcut
from cwt_ext.ops.frozen import FrozenStack
from cwt_ext.ops.library import clock_tensor
from cwt_ext.ops.route import Route, is_eager, route_for
from cwt_ext.ops.stack import run_stack

Dormancy = Literal["reset", "hold"]
Alignment = Literal["start", "end"]
Device = torch.device | str | int | None


class ClockworkBase(DeferredInit):
    """A stack of clockwork layers with any cell. Subclasses give it torch's signatures."""

    proj_size = 0
    _frozen: FrozenStack | None = None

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
        align: Alignment,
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
        arguments.check_choice("align", align, get_args(Alignment))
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
        self.align = align
        self.backend = backend
        self.layer_config = LayerConfig(
            cell, periods, group_sizes, dormant == "hold", bias, directions
        )
        self._cycle = math.lcm(*periods)
        if align == "end" and self._cycle >= MAX_TIME:
            raise ValueError("align='end' needs periods whose least common multiple is below 2**61")
        self._add_parameters(device, dtype)
        self.reset_parameters()

    def _add_parameters(self, device: Device, dtype: torch.dtype | None) -> None:
        hidden_size, directions = self.hidden_size, self.layer_config.directions
        rows = hidden_size * (4 if self.layer_config.cell == "lstm" else 1)
        self._all_weights: list[list[str]] = []
        for layer in range(self.num_layers):
            width = directions * hidden_size if layer else self.input_size
            shapes: dict[str, tuple[int, ...]]
            shapes = {"weight_ih": (rows, width), "weight_hh": (rows, hidden_size)}
            if self.bias:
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

    def __getstate__(self) -> dict[str, Any]:
        # Plain values only, so that `torch.load(weights_only=True)` needs no class but this one.
        state = super().__getstate__() | {"layer_config": tuple(self.layer_config)}
        del state["_pick_weights"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = state.pop("design", None) or state["layer_config"]  # "design" in 0.1.0
        super().__setstate__({"align": "start"} | state | {"layer_config": LayerConfig(*config)})
        self._pick_weights = itemgetter(*self._flat_weights_names)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state_dicts.record_periods(self.layer_config, state_dict_metadata(destination, prefix))

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if state_dicts.periods_match(self.layer_config, prefix, metadata, errors=rest[-1]):
            super()._load_from_state_dict(state, prefix, metadata, *rest)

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
        for parameter in self.parameters():
            self._initialise(parameter)
        self._deferred = any(parameter.is_meta for parameter in self.parameters())

    def _initialise(self, parameter: Tensor) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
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
            "align": "start",
            "backend": "auto",
        }
        changed = [name for name, value in defaults.items() if getattr(self, name, value) != value]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{options}"

    def _run(
        self, input: layout.Input, h: Tensor | None, c: Tensor | None, clock: Any, resets: Any
    ) -> tuple[Any, Tensor, Any, Clock | None]:
        """Return the output, the final h and c, and the clock that continues them."""
        weights = self._weights() if self._frozen is None else None
        if (
            resets is None
            and is_eager()
            and (results := self._take_shortcut(input, h, c, weights, clock))
        ):
            return results
        weights = weights or self._weights()
        x, batch_sizes, h0, c0, steps, batch = layout.time_major(self, input, h, c, weights[0])
        route = route_for(x, h0, c0, *weights)
        if resets is not None:
            resets = layout.time_major_resets(self, input, resets, batch)

        aligned = self._cycle > 1 and self.align == "end"
        if aligned:
            self._refuse_all_but_whole_sequences(h, clock, resets)
            clock = 0
        elif clock is None:
            clock = 0
            if h is not None and self._cycle > 1:
                refuse_continuation(h, c, self, steps, max(self.periods))
        else:
            clock = checked_clock(clock, batch, keep_tensor=route == "operator")
            clock = layout.sorted_clock(input, clock)

        start, timing = clock, None
        if aligned and batch_sizes is None and not self.bidirectional:
            start = -steps % self._cycle
        elif aligned or resets is not None or (isinstance(clock, Tensor) and clock.dim()):
            start, timing = 0, Timing(clock_tensor(clock), resets, aligned)
        call = Call(self.layer_config, x, batch_sizes, h0, c0, weights, start)
        result = run_stack(self, call, self.backend, route, timing)
        output, h, c = layout.like_input(self, input, result)

        if aligned:
            return output, h, c, self._handed_on(None, h, route)
        clock = advanced(clock, layout.row_lengths(input, steps, batch), resets)
        return output, h, c, self._handed_on(layout.unsorted_clock(input, clock), h, route)

    def _handed_on(self, clock: Clock | None, h: Tensor, route: Route) -> Clock | None:
        """Return the clock to go with the final `h`, and mark an `h` that cannot do without it."""
        if route != "eager" and is_traced(h):
            # An int would be a constant of the next call's graph.
            return None if clock is None else clock_tensor(clock)
        readable = route != "operator" or not isinstance(clock, Tensor)
        if self._cycle > 1 and readable and is_mid_cycle(clock, self._cycle):
            mark_mid_cycle(h, self)
        return clock

    def _take_shortcut(
        self,
        input: Any,
        h: Tensor | None,
        c: Tensor | None,
        weights: Sequence[Tensor] | None,
        clock: Any,
    ) -> tuple[Tensor, Tensor, Any, int] | None:
        """Return what `_run` does, if the call is plain and its clock needs no thought. A frozen
        layer needs no `weights`."""
        cycle = self._cycle
        if clock is None and (h is None or cycle == 1):
            clock = 0
        if type(clock) is not int or not 0 <= clock < MAX_TIME or self.align != "start":
            return None
        if weights is None:
            result = shortcut.run_frozen(self, input, h, c, clock)
        elif self.backend in ("auto", "native"):
            result = shortcut.run(self, self.layer_config, input, h, c, weights, clock)
        else:
            return None
        if result is None:
            return None
        clock += input.shape[1 if self.batch_first else 0]
        if clock % cycle:
            mark_mid_cycle(result[1], self)
        return *result, clock

    def _refuse_all_but_whole_sequences(self, h: Tensor | None, clock: Any, resets: Any) -> None:
        if clock is not None or resets is not None:
            raise refuse_alignment("it was given resets=" if clock is None else "it has a clock")
        if h is not None and is_marked(h, self):
            raise refuse_alignment("it was given its own final state")

    def _weights(self) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            try:
                return self._pick_weights(self._parameters)
            except KeyError:
                pass  # parametrized and pruned weights are attributes, not parameters
        return [getattr(self, name) for name in self._flat_weights_names]
