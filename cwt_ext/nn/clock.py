"""The clock: how many steps a sequence has consumed, and the checks that it is not lost."""

import operator
from typing import Any, cast
from weakref import ref

import torch
from torch import Tensor

from cwt_ext._torch_compat import assert_async, is_symbolic
from cwt_ext.ops.library import clock_tensor
from cwt_ext.ops.transforms import read_plain

Clock = int | Tensor

# Periods and clocks stay below this, so that their sums fit the kernels' 64-bit integers.
MAX_TIME = 2**61

_HINT = "Pass clock=<steps consumed so far> to continue a sequence, or clock=0 to start a new one."


def checked_clock(clock: Any, keep_tensor: bool) -> Any:
    """Validate a clock and return it as an `int`. With `keep_tensor`, a tensor is not read."""
    if isinstance(clock, Tensor):
        if clock.is_floating_point() or clock.is_complex() or clock.dtype == torch.bool:
            raise TypeError(f"clock must be an integer, got a tensor of {clock.dtype}")
        if clock.dim() != 0:
            raise ValueError(f"a batch shares one clock, got one of shape {list(clock.shape)}")
        if keep_tensor:
            return clock
        clock = _shared_value(clock)
    elif isinstance(clock, bool) or not hasattr(type(clock), "__index__"):
        raise TypeError(f"clock must be an integer, got {type(clock).__name__}")
    elif not isinstance(clock, int | torch.SymInt):
        clock = operator.index(clock)
    if not 0 <= clock < MAX_TIME:
        raise ValueError(f"clock must be at least 0 and below 2**61, got {clock}")
    return clock


def _shared_value(clock: Tensor) -> int:
    values = set(read_plain(lambda plain: plain.flatten().tolist(), clock))
    if len(values) != 1:
        raise ValueError(f"a batch shares one clock, under vmap too, got {sorted(values)}")
    return values.pop()


def missing_clock() -> ValueError:
    return ValueError(
        "This state has no single clock: it comes from rows of unequal length, or was rebuilt "
        f"without one. {_HINT}"
    )


def is_traced(tensor: Tensor) -> bool:
    """Whether the code is being recorded, so that neither values nor storage mean anything."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_symbolic(tensor)


def mark_mid_cycle(h: Tensor, layer: object) -> None:
    """Note that `h` cannot continue `layer` from clock 0.

    The note goes on the storage, which views and detached tensors share, and dies with it.
    """
    read_plain(lambda plain: setattr(plain.untyped_storage(), "_mid_cycle_of", ref(layer)), h)


def refuse_continuation(
    h: Tensor, c: Tensor | None, layer: object, steps: int, longest: int
) -> None:
    """Raise if a state that came without a clock evidently continues a sequence."""
    if is_traced(h):
        _refuse_traced_continuation(h, c, steps, longest)
        return
    if h.is_meta:
        return

    owner = read_plain(lambda plain: getattr(plain.untyped_storage(), "_mid_cycle_of", None), h)
    if owner is not None and owner() is layer:
        evidence = "is this layer's own output from the middle of a cycle"
    elif steps < longest and any(read_plain(_any, part) for part in (h, c) if part is not None):
        evidence = "is not zero and the input is shorter than the longest period"
    else:
        return
    advice = "" if c is None else " The state that the layer returns, or its .detach(), has one."
    raise ValueError(
        f"The state {evidence}, so it seems to continue a sequence, but it has no clock.{advice} "
        f"{_HINT}"
    )


def _any(values: Tensor) -> bool:
    return bool(values.any())


def _refuse_traced_continuation(h: Tensor, c: Tensor | None, steps: Any, longest: int) -> None:
    if isinstance(steps, torch.SymInt) and steps.node.has_hint():
        # Comparing a free length would bound it, so the exported program checks each call itself.
        zero = ~h.any() if c is None else ~(h.any() | c.any())
        assert_async(
            zero | (clock_tensor(cast(int, steps)) >= longest),
            f"The state has no clock, and the input is shorter than the longest period. {_HINT}",
        )
        steps = steps.node.hint
    if steps < longest:
        raise ValueError(
            "Traced code cannot tell whether a bare state starts a sequence or continues one, "
            f"and this input is shorter than the longest period. {_HINT}"
        )
