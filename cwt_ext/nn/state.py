"""The state of a clockwork LSTM: `(h, c)`, with the clock that continues it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cwt_ext._torch_compat import pytree
from cwt_ext.nn.clock import Clock
from cwt_ext.ops.library import clock_tensor


# FSDP rebuilds a tuple from its items alone, but a dataclass from its fields, clock included.
@dataclass(init=False, repr=False, eq=False)
class State(tuple[Tensor, Tensor]):
    """The pair `(h, c)` with the `clock` that continues it.

    The clock is an `int`, or a 0-d CPU tensor once the state has passed through traced code or a
    pytree function. It is None where there is no single one: after rows of unequal length.
    """

    pair: tuple[Tensor, ...] = property(tuple)  # type: ignore[assignment]
    clock: Clock | None = None

    def __new__(cls, pair: Iterable[Tensor], clock: Clock | None = None) -> "State":
        state = tuple.__new__(cls, pair)
        state.clock = clock
        return state

    def detach(self) -> "State":
        """Cut the state from its history and keep the clock, for truncated backpropagation."""
        return State((self[0].detach(), self[1].detach()), self.clock)

    def __repr__(self) -> str:
        return f"State({tuple(self)!r}, clock={self.clock!r})"


def _flatten(state: State) -> tuple[list[Tensor], None]:
    # Export would freeze an int leaf, and vmap refuses one.
    return [*state] if state.clock is None else [*state, clock_tensor(state.clock)], None


def _flatten_with_keys(state: State) -> tuple[list[tuple[Any, Tensor]], None]:
    keys: list[Any] = [pytree.SequenceKey(0), pytree.SequenceKey(1), pytree.GetAttrKey("clock")]
    return list(zip(keys, _flatten(state)[0], strict=False)), None


def _unflatten(leaves: Iterable[Tensor], _: None) -> State:
    h, c, *clock = leaves
    return State((h, c), *clock)


pytree.register_pytree_node(
    State,
    _flatten,
    _unflatten,
    serialized_type_name="cwt_ext.State",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([State, (State, "cwt_ext.clock.State")])  # as 0.1.0 saved
