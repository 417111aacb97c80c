"""A stack of layers, with dropout between them."""

from functools import partial

import torch
from torch import Tensor

from cwt_ext.backends.layers import run_layers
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


def _dropout(x: Tensor, share: float, route: Route) -> Tensor:
    if route != "eager" or not x.is_cpu or share == 1:
        return torch.nn.functional.dropout(x, share)
    # The same mask from the same draws, in half the time: torch's CPU dropout can take as long as
    # the layers on either side of it.
    kept = torch.rand_like(x, dtype=torch.float64).lt_(1 - share)
    return x * kept.to(x.dtype).div_(1 - share)
