"""The compiled kernels under eager autograd."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cwt_ext._torch_compat import in_transform, is_batched_gradient, is_zero_tensor
from cwt_ext.backends import recompute, reference, stock
from cwt_ext.backends.autocast import without_autocast
from cwt_ext.backends.layers import run_layers
from cwt_ext.backends.native import require_kernels
from cwt_ext.backends.types import IN_MEMORY, Call, GradOutputs, Kernels, NeedsInputGrad, Result


def run(call: Call, kernels: Kernels | None = None) -> Result:
    kernels = kernels or require_kernels(call.input.device)
    if torch.is_grad_enabled():
        arguments = call.operands
        for argument in arguments:
            if argument is not None and argument.requires_grad:
                return Result(*_Layer.apply(kernels, call, *arguments))
    return kernels.forward(call, False)[0]


def differentiate(
    kernels: Kernels, call: Call, reserve: Tensor, grad_outputs: GradOutputs, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """As `gradients`, by another way if the kernels cannot give them."""
    if _beyond_kernels(grad_outputs, (reserve, *call.operands)):
        return recompute.gradients(_differentiable(call), call, grad_outputs, wanted)
    return gradients(kernels, call, reserve, grad_outputs, wanted)


def gradients(
    kernels: Kernels, call: Call, reserve: Tensor, grad_outputs: GradOutputs, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradients of input, h0, c0 and weights: at least those that are `wanted`."""
    needs_input_grad = NeedsInputGrad.of_operands(wanted)
    grad_outputs = GradOutputs(
        *[grad if grad is None else _in_memory(grad) for grad in grad_outputs]
    )
    reserve = reserve.resolve_neg()
    with without_autocast(call.input.device):  # the forward pass settled the precision
        input, h0, c0, weights = kernels.backward(call, reserve, grad_outputs, needs_input_grad)
    return [
        input if wanted[0] else None,
        h0 if wanted[1] else None,
        c0 if wanted[2] else None,
        *(weights if needs_input_grad.weights else [None] * len(call.weights)),
    ]


def _in_memory(grad: Tensor) -> Tensor | None:
    """Autograd may hand over a sparse or lazily negated gradient, or zeros that have no storage."""
    if is_zero_tensor(grad):
        return None
    return grad.to_dense() if grad.is_sparse else grad.resolve_neg()


def _beyond_kernels(grad_outputs: GradOutputs, saved: Sequence[Tensor | None]) -> bool:
    """Whether this backward pass is itself being differentiated or vectorised, or is given
    tensor subclasses, by autograd or by a hook on the saved tensors."""
    if torch.is_grad_enabled() or in_transform():
        return True
    if not IN_MEMORY.issuperset(map(type, (*grad_outputs, *saved))):
        return True
    return any(grad is not None and is_batched_gradient(grad) for grad in grad_outputs)


def _differentiable(call: Call) -> Callable[[Call], Result]:
    """torch's CPU layers have second derivatives, but cuDNN has none, nor has either a `vmap`."""
    second = call.input.is_cpu and torch.is_grad_enabled() and not in_transform()
    return partial(run_layers, stock.run if second else reference.run, layers=call.layers)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, call: Call, *arguments: Tensor | None) -> tuple:
        result, reserve = kernels.forward(call, True)
        ctx.set_materialize_grads(False)
        # Every tensor goes through autograd, so that checkpointing and offloading can free it.
        ctx.save_for_backward(reserve, *arguments)
        ctx.constants = kernels, call.config, call.batch_sizes, call.clock
        return tuple(result)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        kernels, config, batch_sizes, clock = ctx.constants
        reserve, input, h0, c0, *weights = ctx.saved_tensors
        call = Call(config, input, batch_sizes, h0, c0, weights, clock)
        wanted = ctx.needs_input_grad[2:]
        return None, None, *differentiate(kernels, call, reserve, GradOutputs(*grads), wanted)
