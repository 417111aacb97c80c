"""A stack of layers, with dropout between them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Result, Timing
from cwt_ext.ops.route import Route, run_layer


def run_stack(
    call: Call,
    layers: int,
    dropout: float,
    backend: str,
    route: Route,
    timing: Timing | None = None,
) -> Result:
    """Run `call`, whose state and weights are those of all the layers, in order."""
    if layers == 1:
        return run_layer(call, backend, route, timing)
    run = partial(run_layer, backend=backend, route=route, timing=timing)
    between = partial(_dropout, share=dropout, route=route) if dropout else None
    return run_layers(run, call, layers, between)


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


def _dropout(x: Tensor, share: float, route: Route) -> Tensor:
    if route != "eager" or not x.is_cpu or share == 1:
        return torch.nn.functional.dropout(x, share)
    # The same mask from the same draws, in half the time: torch's CPU dropout can take as long as
    # the layers on either side of it.
    kept = torch.rand_like(x, dtype=torch.float64).lt_(1 - share)
    return x * kept.to(x.dtype).div_(1 - share)
