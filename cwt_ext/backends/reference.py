"""The equations as a plain loop: the definition that every other backend is tested against."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Cell, LayerConfig, Result, Timing


def run(call: Call, timing: Timing | None = None) -> Result:
    config = call.config
    packed = call.batch_sizes is not None
    xs = (
        call.input.unbind()
        if call.batch_sizes is None
        else call.input.split(call.batch_sizes.tolist())
    )
    zeros = call.input.new_zeros(config.directions, len(xs[0]), config.hidden_size)
    h0 = zeros if call.h0 is None else call.h0
    c0 = zeros if call.c0 is None else call.c0

    outputs, h_n, c_n = [], [], []
    for direction in range(config.directions):
        weights = weights_of(call, direction)
        h, c = h0[direction], c0[direction]
        ys = list(xs)
        if timing is not None:
            times, restarts = timetable(timing, xs, reverse=direction == 1)
        for position in reversed(range(len(xs))) if direction else range(len(xs)):
            rows = len(xs[position])  # packed rows that are too short for it keep their state
            x, old_h, old_c = xs[position], h[:rows], c[:rows]
            if timing is None:
                time = call.clock + position + 1
                ys[position], new_c = step(config, weights, time, x, old_h, old_c)
            else:
                fresh = restarts[position][:rows, None]
                old_h, old_c = old_h.masked_fill(fresh, 0), old_c.masked_fill(fresh, 0)
                own_times = times[position][:rows]
                ys[position], new_c = step_rows(config, weights, own_times, x, old_h, old_c)
            h, c = torch.cat([ys[position], h[rows:]]), torch.cat([new_c, c[rows:]])
        outputs.append(torch.cat(ys) if packed else torch.stack(ys))
        h_n.append(h)
        c_n.append(c)

    final_c = torch.stack(c_n) if config.cell == "lstm" else None
    return connect(Result(torch.cat(outputs, -1), torch.stack(h_n), final_c), call)


def step(
    config: LayerConfig, weights: Sequence[Tensor], time: int, x: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance `h` and `c`, each (batch, hidden), to `time`."""
    # Each weight as (gates, hidden, ...), so that a group's rows are one slice.
    w_ih, w_hh, *biases = (w.unflatten(0, (-1, config.hidden_size)) for w in weights)
    b_ih, b_hh = biases or [w_hh.new_zeros(w_hh.shape[:2])] * 2
    edges = [0, *accumulate(config.group_sizes)]
    groups = [(p, slice(edges[g], edges[g + 1])) for g, p in enumerate(config.periods)]

    states = []
    for period, units in groups:
        if time % period == 0:
            from_x = x @ w_ih[:, units].mT + b_ih[:, None, units]
            from_h = b_hh[:, None, units]
            for source_period, source in groups:
                if source_period >= period:
                    from_h = from_h + h[:, source] @ w_hh[:, units, source].mT
            states.append(activate(config.cell, from_x, from_h, h[:, units], c[:, units]))
        elif config.hold:
            states.append((h[:, units], c[:, units]))
        else:
            states.append((torch.zeros_like(h[:, units]), torch.zeros_like(c[:, units])))
    return torch.cat([h for h, _ in states], 1), torch.cat([c for _, c in states], 1)


def step_rows(
    config: LayerConfig, weights: Sequence[Tensor], times: Tensor, x: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance each row to its own time."""
    groups = zip(config.periods, config.group_sizes, strict=True)
    fires = torch.cat(
        [(times % period == 0)[:, None].expand(-1, size) for period, size in groups], 1
    )
    new_h, new_c = step(config, weights, 0, x, h, c)  # every group fires at time 0
    return new_h.where(fires, h if config.hold else 0), new_c.where(fires, c if config.hold else 0)


def timetable(
    timing: Timing, xs: Sequence[Tensor], reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """For each position: every row's time, and whether its state is zeroed before the step."""
    rows = torch.arange(len(xs[0]), device=xs[0].device)
    never = rows < 0
    resets = [never] * len(xs) if timing.resets is None else [*timing.resets.to(rows.device)]
    time = timing.clocks.to(rows.device).expand(len(rows))
    if timing.align_end:  # the last step that this direction takes is at time 0
        time = time - (1 if reverse else sum(rows < len(x) for x in xs))
    times = []
    for reset in resets:
        time = time.masked_fill(reset, 0) + 1
        times.append(time)
    # Going backwards, a row leaves an episode after that episode's first step.
    return times, [*resets[1:], never] if reverse else resets


def activate(
    cell: Cell, from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the new `h` and `c` from what `x` and `h` add to the gates, (gates, batch, units)."""
    sums = from_x + from_h
    if cell == "gru":
        r, z = sums[:2].sigmoid()
        return (1 - z) * (from_x[2] + r * from_h[2]).tanh() + z * h, c
    if cell == "lstm":
        i, f, g, o = sums.unbind()
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    return sums[0].tanh() if cell == "tanh" else sums[0].relu(), c


def weights_of(call: Call, direction: int) -> Sequence[Tensor]:
    count = 4 if call.config.bias else 2
    return call.weights[direction * count : (direction + 1) * count]


def connect(result: Result, call: Call) -> Result:
    """Give every argument a gradient, of zeros if it was never read."""
    if 1 in call.config.periods:  # then something reads each of them on the first step
        return result
    zero = sum(operand[:0].sum() for operand in call.operands if operand is not None)
    output, h_n, c_n = result
    return Result(output + zero, h_n + zero, None if c_n is None else c_n + zero)
