"""The equations as a plain loop: the definition that every other backend is tested against."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Cell, LayerConfig, Result


def run(call: Call) -> Result:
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
        for position in reversed(range(len(xs))) if direction else range(len(xs)):
            rows = len(xs[position])  # packed rows that are too short for it keep their state
            time = call.clock + position + 1
            ys[position], new_c = step(config, weights, time, xs[position], h[:rows], c[:rows])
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
    arguments = (call.input, call.h0, call.c0, *call.weights)
    zero = sum(argument[:0].sum() for argument in arguments if argument is not None)
    output, h_n, c_n = result
    return Result(output + zero, h_n + zero, None if c_n is None else c_n + zero)
