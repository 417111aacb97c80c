"""Plain eager calls on the CPU, straight to the kernels, with a whole stack in one native call.

On a small call the checks and conversions of the full way take longer than the layer itself.
Here the kernels do the checking, and whatever they refuse goes the full way after all, to be
converted or to get its error.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends import native
from cwt_ext.backends.native import autograd
from cwt_ext.backends.types import IN_MEMORY, Call, LayerConfig

_CPU = torch.device("cpu")
_LOWERED = (torch.float32, torch.bfloat16)
_REQUIRES_GRAD = attrgetter("requires_grad")
_REFUSALS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def run(
    layer: Any,
    config: LayerConfig,
    input: Any,
    h: Tensor | None,
    c: Tensor | None,
    weights: Sequence[Tensor],
    clock: int,
) -> tuple[Tensor, Tensor, Any] | None:
    """Return the output, h and c, or None if the call is not plain."""
    if type(input) is not Tensor or not input.is_cpu or (layer.training and layer.dropout):
        return None
    kernels: Any = native.kernels_for(_CPU)
    operands = [input] if h is None else [input, h] if c is None else [input, h, c]
    operands += weights
    if type(kernels) is str or not IN_MEMORY.issuperset(map(type, operands)):
        return None
    try:
        if torch.is_autocast_enabled("cpu"):
            if torch.get_autocast_dtype("cpu") is not torch.bfloat16 or input.dtype not in _LOWERED:
                return None
            input = input.bfloat16()
        elif input.dtype is torch.bfloat16 and any(t.dtype != input.dtype for t in operands):
            return None  # the kernels take float32 beside bfloat16, which only autocast should
        x = input.transpose(0, 1) if layer.batch_first else input
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, operands)):
            call = Call(config, x, None, h, c, weights, clock)
            result = autograd.record(kernels, call, x, h, c, *weights)
        elif any(map(Tensor.is_neg, operands)):
            return None
        else:
            forward = kernels.forward_of(config, layer.num_layers)
            result = forward(x, None, h, c, weights, clock, None, None)
    except _REFUSALS:
        return None
    return result if x is input else (result[0].transpose(0, 1), *result[1:])


def run_frozen(
    layer: Any, input: Any, h: Tensor | None, c: Tensor | None, clock: int
) -> tuple[Tensor, Tensor, Any] | None:
    """The same for a frozen layer, which takes no notice of autocast."""
    frozen = layer._frozen
    if frozen.infer is None or not frozen.serves(layer):
        return None
    operands = (input,) if h is None else (input, h) if c is None else (input, h, c)
    try:
        for operand in operands:
            if type(operand) not in IN_MEMORY or operand.is_neg():
                return None
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, (*operands, *frozen.parameters))):
            return None
        return frozen.infer(input, h, c, clock, layer.batch_first, torch.get_num_threads())
    except _REFUSALS:
        return None
