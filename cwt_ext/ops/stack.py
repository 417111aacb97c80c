"""A stack of layers, with dropout between them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.layers import run_layers
from cwt_ext.backends.types import Call, Result, Timing
from cwt_ext.ops.frozen import stack_of
from cwt_ext.ops.route import Route, run_layer


def run_stack(
    layer: Any, call: Call, backend: str, route: Route, timing: Timing | None = None
) -> Result:
    """Run a call of the module `layer`. Its state and weights are all the layers', in order."""
    layers, dropout = layer.num_layers, layer.dropout if layer.training else 0
    if layer._frozen is not None and route == "eager":
        return stack_of(layer).run(call, layers, timing)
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
