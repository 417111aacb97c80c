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


def _advice(has_c: bool) -> str:
    whole = "Pass the returned state back whole (its .detach() keeps the clock), or give"
    return (
        f"{whole if has_c else 'Give'} clock=, the steps that each row has already consumed; "
        "resets= restarts single rows. For a layer with no clock, use "
        f"cwt_ext.{'LSTM' if has_c else 'RNN'}."
    )


def checked_clock(clock: Any, batch: int, keep_tensor: bool) -> Any:
    """Validate a clock. One for all rows becomes an `int`, unless `keep_tensor` forbids reading."""
    if isinstance(clock, Tensor):
        if clock.is_floating_point() or clock.is_complex() or clock.dtype == torch.bool:
            raise TypeError(f"clock must be an integer, got a tensor of {clock.dtype}")
        if clock.dim() != 0 and clock.shape != (batch,):
            raise ValueError(
                f"clock must be one integer, or one for each of the {batch} rows, got a tensor of "
                f"shape {list(clock.shape)}"
            )
        if keep_tensor:
            return clock.long()
        if clock.dim():
            for value in read_plain(lambda plain: plain.flatten().tolist(), clock):
                check_range(value)
            return clock.to("cpu", torch.int64)
        clock = _shared_value(clock)
    elif isinstance(clock, bool) or not hasattr(type(clock), "__index__"):
        raise TypeError(f"clock must be an integer, got {type(clock).__name__}")
    elif not isinstance(clock, int | torch.SymInt):
        clock = operator.index(clock)
    check_range(clock)
    return clock


def check_range(clock: Any) -> None:
    if not 0 <= clock < MAX_TIME:
        raise ValueError(f"clock must be at least 0 and below 2**61, got {clock}")


def advanced(clock: Clock, lengths: Clock, resets: Tensor | None) -> Clock:
    """The clock after a call whose rows have these lengths. `resets` is (steps, batch)."""
    if resets is None:
        return clock + lengths  # never in place: a tensor clock belongs to the caller
    resets = resets.cpu()
    positions = torch.arange(resets.shape[0], device="cpu")[:, None]
    last_reset = torch.where(resets, positions, -1).amax(0)
    return lengths + torch.where(last_reset < 0, clock_tensor(clock).cpu(), -last_reset)


def is_mid_cycle(clock: Clock | None, cycle: int) -> bool:
    if isinstance(clock, Tensor):
        return read_plain(_any, clock % min(cycle, 2**62))
    return clock is None or clock % cycle != 0


def _shared_value(clock: Tensor) -> int:
    values = set(read_plain(lambda plain: plain.flatten().tolist(), clock))
    if len(values) != 1:
        raise ValueError(f"vmap needs one clock for all its samples, got {sorted(values)}")
    return values.pop()


def missing_clock() -> ValueError:
    return ValueError(
        "This state has no clock: it was rebuilt without one, or ends a whole sequence. "
        + _advice(has_c=True)
    )


def refuse_alignment(reason: str) -> ValueError:
    return ValueError(
        f"align='end' sets the clock from each row's length, so it takes whole sequences, but "
        f"{reason}. Use align='start' to continue a sequence."
    )


def is_traced(tensor: Tensor) -> bool:
    """Whether the code is being recorded, so that neither values nor storage mean anything."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_symbolic(tensor)


def mark_mid_cycle(h: Tensor, layer: object) -> None:
    """Note that `h` cannot continue `layer` from clock 0.

    The note goes on the storage, which views and detached tensors share, and dies with it.
    """
    read_plain(lambda plain: setattr(plain.untyped_storage(), "_mid_cycle_of", ref(layer)), h)


def is_marked(h: Tensor, layer: object) -> bool:
    if is_traced(h):
        return False
    owner = read_plain(lambda plain: getattr(plain.untyped_storage(), "_mid_cycle_of", None), h)
    return owner is not None and owner() is layer


def refuse_continuation(
    h: Tensor, c: Tensor | None, layer: object, steps: int, longest: int
) -> None:
    """Raise if a state that came without a clock evidently continues a sequence."""
    if is_traced(h):
        _refuse_traced_continuation(h, c, steps, longest)
        return
    if h.is_meta:
        return

    if is_marked(h, layer):
        evidence = "is this layer's own output from the middle of a cycle"
    elif steps < longest and any(read_plain(_any, part) for part in (h, c) if part is not None):
        evidence = "is not zero and the input is shorter than the longest period"
    else:
        return
    raise ValueError(
        f"The state {evidence}, so it seems to continue a sequence, but it has no clock. "
        + _advice(has_c=c is not None)
    )


def _any(values: Tensor) -> bool:
    return bool(values.any())


def _refuse_traced_continuation(h: Tensor, c: Tensor | None, steps: Any, longest: int) -> None:
    advice = _advice(has_c=c is not None)
    if isinstance(steps, torch.SymInt) and steps.node.has_hint():
        # Comparing a free length would bound it, so the exported program checks each call itself.
        zero = ~h.any() if c is None else ~(h.any() | c.any())
        assert_async(
            zero | (clock_tensor(cast(int, steps)) >= longest),
            f"The state has no clock, and the input is shorter than the longest period. {advice}",
        )
        steps = steps.node.hint
    if steps < longest:
        raise ValueError(
            "Traced code cannot tell whether a bare state starts a sequence or continues one, "
            f"and this input is shorter than the longest period. {advice}"
        )
