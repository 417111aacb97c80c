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

from cwt_ext._torch_compat import in_transform, untransformed_apply
from cwt_ext.backends import native
from cwt_ext.backends.native import autograd
from cwt_ext.backends.types import IN_MEMORY, Call, GradOutputs, LayerConfig, NeedsInputGrad

_CPU = torch.device("cpu")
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
        lowered = input.dtype is torch.bfloat16
        if torch.is_autocast_enabled("cpu"):
            if not (lowered := torch.get_autocast_dtype("cpu") is torch.bfloat16):
                return None
        elif lowered and any(operand.dtype != input.dtype for operand in operands):
            return None  # the kernels take float32 beside bfloat16, which only autocast should
        if any(map(Tensor.is_neg, operands)):
            return None
        passes = kernels.passes_of(config, layer.num_layers, lowered)
        x = input.transpose(0, 1) if layer.batch_first else input
        if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, operands)):
            result = _record(passes, clock, x, h, c, *weights)
        else:
            result = passes.forward(x, None, h, c, weights, clock)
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


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Any, clock: int, *operands: Any) -> tuple:
        input, h0, c0, *weights = operands
        reserve = passes.new_reserve(input, input.shape[1], h0 is not None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(reserve, *operands)
        ctx.constants = passes, clock
        return passes.forward(input, None, h0, c0, weights, clock, reserve)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        passes, clock = ctx.constants
        reserve, input, h0, c0, *weights = saved = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        given = [tensor for tensor in (*saved, *grads) if tensor is not None]
        plain = IN_MEMORY.issuperset(map(type, given)) and not any(map(Tensor.is_neg, given))
        if plain and not (torch.is_grad_enabled() or in_transform()):
            needs = NeedsInputGrad.of_operands(wanted)
            try:
                *found, of_weights = passes.backward(
                    input, None, h0, c0, weights, clock, reserve, grads, needs
                )
                return None, None, *found, *(of_weights or [None] * len(weights))
            except _REFUSALS:
                pass
        input = input.bfloat16() if passes.lowered else input
        call = Call(passes.config, input, None, h0, c0, weights, clock)
        kernels = native.require_kernels(_CPU)
        return (
            None,
            None,
            *autograd.differentiate(kernels, call, reserve, GradOutputs(*grads), wanted),
        )


_record = untransformed_apply(_Stack)
