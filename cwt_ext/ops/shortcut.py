"""Plain inference on the CPU, straight to the kernels.

On a streaming step the checks and conversions of the full way take longer than the layer itself.
Here the kernels do the checking, and whatever they refuse goes the full way after all, to be
converted or to get its error.
"""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from cwt_ext._torch_compat import dispatch_modes, in_transform, is_tracing
from cwt_ext.backends.native import kernels_for
from cwt_ext.backends.types import IN_MEMORY, LayerConfig

_REQUIRES_GRAD = attrgetter("requires_grad")


def infer(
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
    operands = [input] if h is None else [input, h] if c is None else [input, h, c]
    frozen = layer._frozen
    if frozen is None:
        operands += weights
        packed = None
    else:
        weights, packed = frozen.weights, frozen.packed
    if not IN_MEMORY.issuperset(map(type, operands)):
        return None
    if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, operands)):
        return None
    if in_transform() or dispatch_modes() or is_tracing() or torch.is_autocast_enabled("cpu"):
        return None
    if any(map(Tensor.is_neg, operands)) or (layer.training and layer.dropout and frozen is None):
        return None
    run = _inference(config, layer.num_layers)
    try:
        if not layer.batch_first:
            return run(input, None, h, c, weights, clock, packed)
        output, h, c = run(input.transpose(0, 1), None, h, c, weights, clock, packed)
    except (IndexError, RuntimeError, ValueError):
        return None
    return output.transpose(0, 1), h, c


@lru_cache(maxsize=256)
def _inference(config: LayerConfig, layers: int) -> Any:
    kernels: Any = kernels_for(torch.device("cpu"))
    return _no_kernels if isinstance(kernels, str) else kernels.inference(config, layers)


def _no_kernels(*_: Any) -> None:
    raise RuntimeError("there are no kernels")
