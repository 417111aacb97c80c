"""Resets, per-row clocks and `align="end"`, as calls that every backend takes.

A *segment* is the steps of one row from one reset to the next. Segments that start in the same
phase of the cycle run together, as the packed rows of one call.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cwt_ext.backends.reference import weights_of
from cwt_ext.backends.types import Call, Result, Timing

Runner = Callable[[Call], Result]


class _Segments(NamedTuple):
    """One entry for each segment, in order of row and then of time, on the CPU."""

    row: Tensor
    start: Tensor
    length: Tensor


def run(runner: Runner, call: Call, timing: Timing) -> Result:
    """Run `call` with `timing`. Its state may be a whole stack's, unless it aligns at the end."""
    if call.batch == 0:
        return runner(call)
    if timing.align_end:
        return _run_aligned(runner, call)
    return _run_from_clocks(runner, call, timing)


def _run_from_clocks(runner: Runner, call: Call, timing: Timing) -> Result:
    phases = (timing.clocks.cpu() % _cycle(call)).expand(call.batch)
    resets = None if timing.resets is None else timing.resets.cpu()
    if resets is not None and resets[0].any():
        phases = phases.masked_fill(resets[0], 0)
        call = _with_forward_state_zeroed(call, resets[0])
    if (resets is None or not resets[1:].any()) and (phases == phases[0]).all():
        return runner(call._replace(clock=int(phases[0])))
    segments = _cut(call, resets)
    phases = phases[segments.row].masked_fill(segments.start > 0, 0)
    return _run_segments(runner, call, segments, phases)


def _run_aligned(runner: Runner, call: Call) -> Result:
    """The reverse direction ends on a row's first position, so it runs forward on flipped rows."""
    config, segments = call.config._replace(directions=1), _cut(call, None)
    phases = -segments.length % _cycle(call)
    results = []
    for direction in range(call.config.directions):
        h0, c0 = (None if part is None else part[direction, None] for part in (call.h0, call.c0))
        own = call._replace(config=config, h0=h0, c0=c0, weights=weights_of(call, direction))
        results.append(_run_segments(runner, own, segments, phases, flip=direction == 1))
    return _join(results, output_dim=-1, state_dim=0)


def _cycle(call: Call) -> int:
    return min(math.lcm(*call.config.periods), 2**62)  # a longer one changes no clock either


def _batch_sizes(call: Call) -> Tensor:
    if call.batch_sizes is not None:
        return call.batch_sizes
    return torch.full((len(call.input),), call.batch, device="cpu")


def _cut(call: Call, resets: Tensor | None) -> _Segments:
    alive = _range(call.batch)[:, None] < _batch_sizes(call)
    starts = torch.zeros_like(alive) if resets is None else resets.T & alive
    starts[:, 0] = True
    row, start = starts.nonzero().unbind(1)
    next_start = start.roll(-1)  # 0 after a row's last segment
    stop = torch.where(next_start > 0, next_start, alive.sum(1)[row])
    return _Segments(row, start, stop - start)


def _with_forward_state_zeroed(call: Call, rows: Tensor) -> Call:
    if call.h0 is None:
        return call
    zeroed = (~_is_reverse(call, call.h0) & rows)[..., None].to(call.h0.device)
    c0 = None if call.c0 is None else call.c0.masked_fill(zeroed, 0)
    return call._replace(h0=call.h0.masked_fill(zeroed, 0), c0=c0)


def _is_reverse(call: Call, state: Tensor) -> Tensor:
    return _range(len(state))[:, None] % call.config.directions == 1


def _run_segments(
    runner: Runner, call: Call, segments: _Segments, phases: Tensor, flip: bool = False
) -> Result:
    device, sizes = call.input.device, _batch_sizes(call)
    first_rows, flat = sizes.cumsum(0) - sizes, call.input.flatten(0, -2)
    is_first = segments.start == 0
    is_last = is_first.roll(-1)

    def initial(state: Tensor | None, chosen: Tensor) -> Tensor | None:
        """A row's state goes to the segment that each direction meets first."""
        if state is None:
            return None
        unused = ~torch.where(_is_reverse(call, state), is_last[chosen], is_first[chosen])
        taken = state.index_select(1, segments.row[chosen].to(device))
        return taken.masked_fill(unused[..., None].to(device), 0)

    longest_first = segments.length.argsort(descending=True, stable=True)
    results, places, members = [], [], []
    for phase in phases.unique().tolist():
        chosen = longest_first[phases[longest_first] == phase]
        batch_sizes, positions, rows = _pack(_Segments(*(part[chosen] for part in segments)), flip)
        place = first_rows[positions] + rows
        input = flat.index_select(0, place.to(device))
        h0, c0 = initial(call.h0, chosen), initial(call.c0, chosen)
        own = call._replace(input=input, batch_sizes=batch_sizes, h0=h0, c0=c0, clock=phase)
        results.append(runner(own))
        places.append(place)
        members.append(chosen)

    output, h_n, c_n = _join(results, output_dim=0, state_dim=1)
    output = output.index_select(0, _inverse(torch.cat(places)).to(device))
    found_at = _inverse(torch.cat(members))
    ends = torch.where(_is_reverse(call, h_n), found_at[is_first], found_at[is_last])
    final = _range(len(h_n))[:, None].to(device), ends.to(device)
    output = output.unflatten(0, call.input.shape[:-1])
    return Result(output, h_n[final], None if c_n is None else c_n[final])


def _pack(segments: _Segments, flip: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Pack segments, longest first. Return the batch sizes, and each element's position and row."""
    batch_sizes = segments.length.bincount()[1:].flip(0).cumsum(0).flip(0)
    step = torch.repeat_interleave(batch_sizes)
    member = _range(len(step)) - (batch_sizes.cumsum(0) - batch_sizes)[step]
    if flip:
        step = segments.length[member] - 1 - step
    return batch_sizes, segments.start[member] + step, segments.row[member]


def _join(results: list[Result], output_dim: int, state_dim: int) -> Result:
    if len(results) == 1:
        return results[0]
    outputs, h_n, c_n = zip(*results, strict=True)
    final_c = None if c_n[0] is None else torch.cat(c_n, state_dim)
    return Result(torch.cat(outputs, output_dim), torch.cat(h_n, state_dim), final_c)


def _inverse(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(0, permutation, _range(len(permutation)))


def _range(stop: int) -> Tensor:
    return torch.arange(stop, device="cpu")
