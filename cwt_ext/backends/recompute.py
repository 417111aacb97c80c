"""Gradients of a call by running it again under autograd, on a backend made of torch operations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.autocast import run_widened, without_autocast
from cwt_ext.backends.types import Call, GradOutputs, Result


def gradients(
    run: Callable[[Call], Result], call: Call, grad_outputs: GradOutputs, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Return the `wanted` gradients of input, h0, c0 and weights, differentiable in grad mode."""
    differentiable = torch.is_grad_enabled()
    arguments: list[Any] = [*call.operands]
    with torch.enable_grad(), without_autocast(call.input.device):
        # An alias of each keeps apart arguments that are tied, or computed from one another.
        aliases = {
            index: tensor.view_as(tensor)
            if tensor.requires_grad
            else tensor.detach().requires_grad_()
            for index, tensor in enumerate(arguments)
            if tensor is not None and wanted[index]
        }
        input, h0, c0, *weights = (aliases.get(index, t) for index, t in enumerate(arguments))
        call = call._replace(input=input, h0=h0, c0=c0, weights=weights)
        # Only the CPU kernels take float32 beside bfloat16, and keep the state in float32.
        widens = input.dtype == torch.bfloat16 and input.is_cpu
        result = run_widened(run, call, input.dtype) if widens else run(call)
    pairs = [
        (value, grad)
        for value, grad in zip(result, grad_outputs, strict=True)
        if value is not None and grad is not None
    ]
    found = torch.autograd.grad(
        [value for value, _ in pairs],
        list(aliases.values()),
        [grad for _, grad in pairs],
        create_graph=differentiable,
        materialize_grads=True,
    )
    by_index = dict(zip(aliases, found, strict=True))
    return [by_index.get(index) for index in range(len(arguments))]
