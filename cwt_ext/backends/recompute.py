"""Gradients of a call from a graph of its own, which it builds again if none was kept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.autocast import run_widened, without_autocast
from cwt_ext.backends.types import Call, GradOutputs, Result


class Graph:
    """A call that has run under autograd. Its `wanted` operands can be differentiated once."""

    def __init__(self, run: Callable[[Call], Result], call: Call, wanted: Sequence[bool]) -> None:
        operands: list[Any] = [*call.operands]
        with torch.enable_grad(), without_autocast(call.input.device):
            # An alias of each keeps apart operands that are tied, or computed from one another.
            self._aliases = {
                index: tensor.view_as(tensor)
                if tensor.requires_grad
                else tensor.detach().requires_grad_()
                for index, tensor in enumerate(operands)
                if tensor is not None and wanted[index]
            }
            input, h0, c0, *weights = (self._aliases.get(i, t) for i, t in enumerate(operands))
            call = call._replace(input=input, h0=h0, c0=c0, weights=weights)
            # Only the CPU kernels take float32 beside bfloat16, and keep the state in float32.
            widens = input.dtype == torch.bfloat16 and input.is_cpu
            self.result = run_widened(run, call, input.dtype) if widens else run(call)

    def gradients(self, grad_outputs: GradOutputs, wanted: Sequence[bool]) -> list[Tensor | None]:
        """Return the `wanted` ones of input, h0, c0 and weights, differentiable in grad mode."""
        aliases = {index: alias for index, alias in self._aliases.items() if wanted[index]}
        pairs = [
            (value, grad)
            for value, grad in zip(self.result, grad_outputs, strict=True)
            if value is not None and grad is not None
        ]
        found = torch.autograd.grad(
            [value for value, _ in pairs],
            list(aliases.values()),
            [grad for _, grad in pairs],
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
        by_index = dict(zip(aliases, found, strict=True))
        return [by_index.get(index) for index in range(len(wanted))]


def gradients(
    run: Callable[[Call], Result], call: Call, grad_outputs: GradOutputs, wanted: Sequence[bool]
) -> list[Tensor | None]:
    return Graph(run, call, wanted).gradients(grad_outputs, wanted)
