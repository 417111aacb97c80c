"""The state of a clockwork LSTM: `(h, c)`, with the clock that continues it."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from cwt_ext._torch_compat import pytree
from cwt_ext.nn.clock import Clock
from cwt_ext.ops.library import clock_tensor


def _part(index: int) -> Any:
    def replace(state: "State", value: Tensor) -> None:
        if not state._is_draft:
            raise AttributeError("a State is a tuple: make a new one, State((h, c), clock)")
        torch.utils.swap_tensors(state[index], value.view_as(value))

    return property(itemgetter(index), replace)


# FSDP and Lightning rebuild a tuple from its items alone, but a dataclass from all its fields.
@dataclass(init=False, repr=False, eq=False)
class State(tuple[Tensor, Tensor]):
    """The pair `(h, c)` with the `clock` that continues it.

    The clock is an `int`, or a CPU tensor: with an entry for each row after `resets=` or rows of
    unequal length, and 0-d once an `int` has passed through traced code or a pytree function.
    """

    h: Tensor = _part(0)  # noqa: RUF009
    c: Tensor = _part(1)  # noqa: RUF009
    clock: Clock | None = None
    _is_draft = False

    def __new__(
        cls, pair: Iterable[Tensor] = (), clock: Clock | None = None, **fields: Tensor
    ) -> "State":
        state = tuple.__new__(cls, (fields["h"], fields["c"]) if fields else pair)
        state.clock = clock
        return state

    def detach(self) -> "State":
        """Cut the state from its history and keep the clock, for truncated backpropagation."""
        return State((self[0].detach(), self[1].detach()), self.clock)

    def select(self, rows: Tensor | Sequence[int] | slice) -> "State":
        """Take, repeat or reorder rows with their clocks, by indices, a mask or a slice."""
        h, c = self
        if h.dim() != 3:
            raise ValueError("an unbatched state has no rows to select")
        if not isinstance(rows, slice):
            rows = torch.as_tensor(rows, device=h.device)
            if rows.dim() != 1:
                raise ValueError(f"rows must have one dimension, got shape {list(rows.shape)}")
        clock = self.clock
        if isinstance(clock, Tensor) and clock.dim():
            clock = clock[rows if isinstance(rows, slice) else rows.to(clock.device)]
        return State((h[:, rows], c[:, rows]), clock)

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        # Lightning copies a dataclass around the same fields, and then assigns to each. A tuple's
        # items cannot be replaced, so such a draft gets aliases whose contents can.
        is_draft = memo.get(id(self[0])) is self[0]
        parts = [part.view_as(part) if is_draft else deepcopy(part, memo) for part in self]
        state = State(parts, deepcopy(self.clock, memo))
        if is_draft:
            state._is_draft = True
        return state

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
