"""A stack's call, one layer after another."""

from collections.abc import Callable

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Result


def run_layers(
    run: Callable[[Call], Result],
    call: Call,
    layers: int,
    between: Callable[[Tensor], Tensor] | None = None,
) -> Result:
    x, h_n, c_n = call.input, [], []
    for layer in range(layers):
        if layer and between is not None:
            x = between(x)
        x, h, c = run(layer_of(call, layer, layers, x))
        h_n.append(h)
        if c is not None:
            c_n.append(c)
    return Result(x, torch.cat(h_n), torch.cat(c_n) if c_n else None)


def layer_of(stack: Call, layer: int, layers: int, input: Tensor) -> Call:
    config, _, batch_sizes, h0, c0, weights, clock = stack
    own = slice(layer * config.directions, (layer + 1) * config.directions)
    h0, c0 = None if h0 is None else h0[own], None if c0 is None else c0[own]
    count = len(weights) // layers
    weights = weights[layer * count : (layer + 1) * count]
    return Call(config, input, batch_sizes, h0, c0, weights, clock)
