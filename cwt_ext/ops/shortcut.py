"""Plain calls on the CPU, straight to the kernels, with a whole stack in one native call.

On a small call the checks and conversions of the full way take longer than the layer itself.
Here the kernels do the checking, and whatever they refuse goes the full way after all, to be
converted or to get its error.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cwt_ext._torch_compat import dispatch_modes, in_transform, is_tracing
from cwt_ext.backends import native
from cwt_ext.backends.native import autograd
from cwt_ext.backends.types import IN_MEMORY, Call, LayerConfig

_CPU = torch.device("cpu")
_LOWERED = (torch.float32, torch.bfloat16)
_REQUIRES_GRAD = attrgetter("requires_grad")


def run(
    layer: Any,
    config: LayerConfig,
    input: Any,
    h: Tensor | None,
    c: Tensor | None,
    weights: Sequence[Tensor],
    clock: int,
) -> tuple[Tensor, Tensor, Any] | None:
    """Return the output, h and c, or None if the call is not plain. Not for code under Dynamo."""
    if type(input) is not Tensor or not input.is_cpu:
        return None
    kernels: Any = native.kernels_for(_CPU)
    if type(kernels) is str:
        return None
    operands = [input] if h is None else [input, h] if c is None else [input, h, c]
    if (frozen := layer._frozen) is not None:
        if not frozen.serves(layer):
            return None
        if torch.is_grad_enabled():
            operands += frozen.parameters
        weights, packed = frozen.weights, frozen.packed
    elif layer.training and layer.dropout:
        return None
    else:
        operands += weights
        packed = None
    if not IN_MEMORY.issuperset(map(type, operands)):
        return None
    if in_transform() or dispatch_modes() or is_tracing():
        return None
    try:
        if torch.is_autocast_enabled("cpu"):
            lowers = torch.get_autocast_dtype("cpu") is torch.bfloat16 and input.dtype in _LOWERED
            if not lowers or frozen is not None:
                return None
            input = input.bfloat16()
        elif input.dtype is torch.bfloat16 and any(t.dtype != input.dtype for t in operands):
            return None  # the kernels take float32 beside bfloat16, which only autocast should
        x = input.transpose(0, 1) if layer.batch_first else input
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, operands)):
            if frozen is not None:
                return None
            call = Call(config, x, None, h, c, weights, clock)
            result = autograd.record(kernels, call, x, h, c, *weights)
        elif any(map(Tensor.is_neg, operands)):
            return None
        else:
            forward = kernels.forward_of(config, layer.num_layers)
            result = forward(x, None, h, c, weights, clock, None, packed)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return result if x is input else (result[0].transpose(0, 1), *result[1:])
