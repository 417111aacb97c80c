"""The cascade: a clockwork layer from torch's own parts, on any device.

The wiring is one-way, so the units of one period, a *band*, are an ordinary LSTM over the steps
they fire on, whose input includes the slower bands. Under `reset` a slow band has no memory, and
all its firings are one bulk product.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from cwt_ext.backends.padding import fast_widths, widened
from cwt_ext.backends.reference import connect, weights_of
from cwt_ext.backends.types import Call, Cell, LayerConfig, Result

Bands = dict[int, Tensor]  # by period, slowest first

_MAX_STEPS = 2**16 - 1  # cuDNN refuses a longer sequence


class _Weights(NamedTuple):
    """The rows of one band, with the columns that it is wired to."""

    input: Tensor
    slower: Bands
    own: Tensor
    biases: Sequence[Tensor]
    padded: bool


def run(call: Call, padded: bool | None = None) -> Result:
    """`padded` widens each band to what suits cuDNN: by default, a clockwork layer's on a GPU."""
    config = call.config
    padded = call.input.is_cuda and not config.dense if padded is None else padded
    steps = len(call.input if call.batch_sizes is None else call.batch_sizes)
    zeros = call.input.new_zeros(config.directions, call.batch, config.hidden_size)
    h0, c0 = (zeros if state is None else state for state in (call.h0, call.c0))
    if config.dense and steps <= _MAX_STEPS:
        layer = _padded_layer if padded else _torch_layer
        return layer(config.cell, call.input, call.batch_sizes, h0, c0, call.weights)

    states = enumerate(zip(h0.split(1), c0.split(1), strict=True))
    results = [_run_direction(call, direction, h, c, padded) for direction, (h, c) in states]
    outputs, h_n, c_n = zip(*results, strict=True)
    final_c = _cat(c_n, 0) if config.cell == "lstm" else None
    return connect(Result(_cat(outputs, -1), _cat(h_n, 0), final_c), call)


def _run_direction(
    call: Call, direction: int, h: Tensor, c: Tensor, padded: bool
) -> Sequence[Tensor]:
    config, reverse, fresh = call.config, direction == 1, call.h0 is None
    weights = _cut_weights(config, weights_of(call, direction), padded)
    if call.batch_sizes is None:
        return _cascade(config, weights, call.input, h, c, call.clock, reverse, fresh)

    # Packed rows are a series of dense stretches, each with fewer rows than the last.
    shapes = [(len(list(same)), rows) for rows, same in groupby(call.batch_sizes.tolist())]
    stretches = list(call.input.split([steps * rows for steps, rows in shapes]))
    clocks = list(accumulate((steps for steps, _ in shapes), initial=call.clock))
    for index in reversed(range(len(shapes))) if reverse else range(len(shapes)):
        x, rows = stretches[index].unflatten(0, shapes[index]), shapes[index][1]
        y, new_h, new_c = _cascade(
            config, weights, x, h[:, :rows], c[:, :rows], clocks[index], reverse, fresh
        )
        h, c = torch.cat([new_h, h[:, rows:]], 1), torch.cat([new_c, c[:, rows:]], 1)
        stretches[index], fresh = y.flatten(0, 1), False
    return torch.cat(stretches), h, c


def _cascade(
    config: LayerConfig,
    weights: dict[int, _Weights],
    x: Tensor,
    h0: Tensor,
    c0: Tensor,
    clock: int,
    reverse: bool,
    fresh: bool,
) -> Sequence[Tensor]:
    """Run dense rows, and return the output, h_n and c_n. `fresh` says that the state is zero."""
    steps = len(x)
    x = x.flip(0) if reverse else x
    h, c = _split(config, h0, 2), _split(config, c0, 2)
    histories: Bands = {}
    outputs: Bands = {}
    for period, own in weights.items():
        first = (clock + steps if reverse else -clock - 1) % period
        active = range(first, steps, period)
        before = h[period]
        if not active:
            fired = before[:0]
        elif config.hold or period == 1:
            fired, c[period] = _recur(config.cell, own, x, histories, active, before, c[period])
        elif fresh or first > 0:
            fired, c[period] = _fire(config.cell, own, x, histories, active)
        else:  # the very first step reads the given state
            fired, c[period] = _recur(config.cell, own, x, histories, active[:1], before, c[period])
            if active[1:]:
                later, c[period] = _fire(config.cell, own, x, histories, active[1:])
                fired = torch.cat([fired, later])

        if period == 1:
            outputs[period] = fired
        else:
            histories[period] = _history(before, fired, active, config.hold)
            outputs[period] = histories[period][1:]
        if not config.hold and steps - 1 not in active:
            h[period] = c[period] = torch.zeros_like(before)
        elif active:
            h[period] = fired[-1:]

    output = _join(config, outputs)
    return output.flip(0) if reverse else output, _join(config, h), _join(config, c)


def _recur(
    cell: Cell, weights: _Weights, x: Tensor, histories: Bands, active: range, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the firings of a band that remembers. Return every `h` and the last `c`."""
    inputs, w_ih = _inputs(weights, x, histories, active)
    parameters, fired = [w_ih, weights.own, *weights.biases], []
    layer = _padded_layer if weights.padded else _torch_layer
    for part in inputs.split(_MAX_STEPS) if len(inputs) > _MAX_STEPS else [inputs]:
        output, h, last_c = layer(cell, part, None, h, c, parameters)
        c = c if last_c is None else last_c
        fired.append(output)
    return _cat(fired, 0), c


def _fire(
    cell: Cell, weights: _Weights, x: Tensor, histories: Bands, active: range
) -> tuple[Tensor, Tensor]:
    """Run the firings of a band whose own previous state is zero, all at once."""
    # Periods with a common factor never fire on adjacent steps.
    awake = {period: h for period, h in histories.items() if gcd(period, active.step) == 1}
    inputs, weight = _inputs(weights, x, awake, active)
    inputs = inputs.contiguous()
    bias = weights.biases[0] + weights.biases[1] if weights.biases else None
    if cell != "lstm":
        sums = linear(inputs, weight, bias)
        h = sums.tanh() if cell == "tanh" else sums.relu()
        return h, h[-1:]
    # One product per live gate keeps each contiguous, which the activations need to be fast.
    rows, biases = weight.chunk(4), [None] * 4 if bias is None else bias.chunk(4)
    i, g, o = (linear(inputs, rows[gate], biases[gate]) for gate in (0, 2, 3))
    c = i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c[-1:]


def _inputs(weights: _Weights, x: Tensor, histories: Bands, active: range) -> tuple[Tensor, Tensor]:
    """What a band reads on its active steps besides itself, and the weights for that."""
    stride = min(active.step, len(x))  # a huge period would overflow the view's strides
    steps = slice(active[0], active[-1] + 1, stride)
    sources = [t if len(t) == len(active) else t[steps] for t in (x, *histories.values())]
    columns = [weights.input, *(weights.slower[period] for period in histories)]
    return _cat(sources, 2), _cat(columns, 1)


def _history(h0: Tensor, fired: Tensor, active: range, hold: bool) -> Tensor:
    """A slow band's `h` before the first step and after each one."""
    steps = active.stop
    waiting, span = min(active.start, steps), min(active.step, steps)
    if hold:
        start, rest = h0.expand(1 + waiting, -1, -1), fired.repeat_interleave(span, 0)
    else:
        start = pad(h0, (0, 0, 0, 0, 0, waiting))
        rest = pad(fired[:, None], (0, 0, 0, 0, 0, span - 1)).flatten(0, 1)
    return torch.cat([start, rest[: steps - waiting]])


def _torch_layer(
    cell: Cell,
    input: Tensor,
    batch_sizes: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    weights: Sequence[Tensor],
) -> Result:
    """One layer of `nn.LSTM`, `nn.GRU` or `nn.RNN`, with as many directions as `h0` has."""
    directions = len(h0)
    bias = len(weights) == 4 * directions
    weights = _in_one_buffer(weights, directions) if input.is_cuda else weights
    weights = [weight.contiguous() for weight in weights]
    h0 = h0.contiguous()
    function: Any = getattr(torch, cell if cell in ("lstm", "gru") else f"rnn_{cell}")
    state = (h0, c0.contiguous()) if cell == "lstm" else h0
    # cuDNN can only differentiate a call made in training mode.
    options = (weights, bias, 1, 0.0, torch.is_grad_enabled(), directions == 2)
    if batch_sizes is None:
        output, h_n, *c_n = function(input, state, *options, False)
    else:
        output, h_n, *c_n = function(input, batch_sizes, state, *options)
    return Result(output.contiguous(), h_n, c_n[0] if c_n else None)


def _padded_layer(
    cell: Cell,
    input: Tensor,
    batch_sizes: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    weights: Sequence[Tensor],
) -> Result:
    directions, _, units = h0.shape
    widths = fast_widths(cell, input.dtype, input.shape[-1], units)
    if widths == (input.shape[-1], units):
        return _torch_layer(cell, input, batch_sizes, h0, c0, weights)
    input = pad(input, (0, widths[0] - input.shape[-1]))
    h0, c0 = (pad(state, (0, widths[1] - units)) for state in (h0, c0))
    weights = widened(weights, *widths, bias=len(weights) == 4 * directions)
    output, h_n, c_n = _torch_layer(cell, input, batch_sizes, h0, c0, weights)
    return Result(
        output.unflatten(-1, (directions, widths[1]))[..., :units].flatten(-2).contiguous(),
        h_n[..., :units].contiguous(),
        None if c_n is None else c_n[..., :units].contiguous(),
    )


def _in_one_buffer(weights: Sequence[Tensor], directions: int) -> list[Tensor]:
    """Copy weights into cuDNN's layout, matrices first. It would do so itself, with a warning."""
    order = sorted(range(len(weights)), key=lambda index: weights[index].dim() == 1)
    pieces = [weights[index].flatten() for index in order]
    if len(weights) == 2 * directions:  # the layout has room for biases regardless
        pieces.append(pieces[0].new_zeros(2 * directions * len(weights[0])))
    views = torch.cat(pieces).split([len(piece) for piece in pieces])
    return [views[order.index(index)].view(weight.shape) for index, weight in enumerate(weights)]


def _cut_weights(
    config: LayerConfig, weights: Sequence[Tensor], padded: bool
) -> dict[int, _Weights]:
    by_gate = (weight.unflatten(0, (-1, config.hidden_size)) for weight in weights)
    parts = [_split(config, weight, 1) for weight in by_gate]
    bands = {}
    for period in parts[0]:
        w_ih, w_hh, *biases = (part[period].flatten(0, 1) for part in parts)
        columns = _split(config, w_hh, 1, fastest=period)
        own = columns.pop(period)
        bands[period] = _Weights(w_ih, columns, own, biases, padded)
    return bands


def _split(config: LayerConfig, tensor: Tensor, dim: int, fastest: int = 1) -> Bands:
    """Cut the hidden units along `dim` into bands, leaving out those faster than `fastest`."""
    groups = tensor.split(list(config.group_sizes), dim)
    return {
        period: _cat([groups[group] for group in band], dim)
        for period, band in config.bands.items()
        if period >= fastest
    }


def _join(config: LayerConfig, bands: Bands) -> Tensor:
    """Put the units along the last of three dimensions back in the order of their groups."""
    pieces = {}
    for period, band in config.bands.items():
        sizes = [config.group_sizes[group] for group in band]
        pieces[period] = iter(bands[period].split(sizes, 2) if len(band) > 1 else [bands[period]])
    return torch.cat([next(pieces[period]) for period in config.periods], 2)


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
