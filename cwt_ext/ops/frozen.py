"""A stack of layers for inference, whose weights the CPU kernels pack once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from cwt_ext._torch_compat import own_parameters
from cwt_ext.backends.layers import run_layers
from cwt_ext.backends.native import require_kernels
from cwt_ext.backends.types import Call, Result, Timing
from cwt_ext.ops import segments

DTYPES = (torch.float32, torch.bfloat16, torch.int8)


def stack_of(layer: Any) -> "FrozenStack":
    """The layer's frozen stack: a new one if its parameters were swapped for others."""
    if not layer._frozen.serves(layer):
        layer._frozen = FrozenStack(layer._frozen.dtype, [*own_parameters(layer).values()])
    return layer._frozen


class FrozenStack:
    """Runs a frozen layer's eager calls. It keeps the weights of the first one."""

    def __init__(self, dtype: torch.dtype, parameters: Sequence[Tensor] = ()) -> None:
        self.dtype = dtype
        self.parameters = parameters
        self.weights: Sequence[Tensor] = ()
        #: The kernels' own way in, for plain calls after the first.
        self.infer: Callable[..., tuple[Tensor, Tensor, Any]] | None = None
        self._identities = [*map(id, parameters)]
        self._kernels = cast(Any, require_kernels(torch.device("cpu")))
        self.packed = self._kernels.packed_weights(dtype)

    def __reduce__(self) -> tuple:
        return FrozenStack, (self.dtype,)

    def serves(self, layer: Any) -> bool:
        return [*map(id, own_parameters(layer).values())] == self._identities

    def run(self, call: Call, layers: int, timing: Timing | None = None) -> Result:
        weight = call.weights[0]
        if weight.dtype != torch.float32 or not weight.is_cpu:
            raise RuntimeError(
                f"a frozen layer runs in float32 on the CPU, but this one was moved to "
                f"{weight.dtype} on {weight.device}. Move the model that it was copied from instead"
            )
        if not self.weights:
            self.weights = [each.detach().resolve_neg().contiguous() for each in call.weights]
            self.infer = self._kernels.passes_of(call.config, layers).frozen(
                self.weights, self.packed
            )
        run = partial(self._run, layers, timing)
        if torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in call.operands
        ):
            return Result(*_NoBackward.apply(run, call, *call.operands))
        return run(call)

    def _run(self, layers: int, timing: Timing | None, call: Call) -> Result:
        config, input, batch_sizes, h0, c0, _, clock = call
        call = Call(config, _plain(input), batch_sizes, _plain(h0), _plain(c0), self.weights, clock)
        if timing is None:
            return self._run_part(call)
        run = partial(segments.run, self._run_part, timing=timing)
        return run_layers(run, call, layers) if timing.align_end else run(call)

    def _run_part(self, call: Call) -> Result:
        """Run any of the layers or directions, which the kernels know by their weights."""
        run = self._kernels.passes_of(call.config, call.layers).forward
        return Result(*run(*call[1:], None, self.packed))


def _plain(tensor: Tensor | None) -> Any:
    """Under autocast a layer may be handed halves."""
    return None if tensor is None else tensor.float().resolve_neg()


class _NoBackward(torch.autograd.Function):
    """Otherwise the gradient of all that came before the layer would be lost in silence."""

    @staticmethod
    def forward(ctx: Any, run: Any, call: Call, *operands: Tensor | None) -> tuple:
        return tuple(run(call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        raise RuntimeError(
            "a frozen layer has no backward pass: train the model that freeze() copied, or detach "
            "the layer's input"
        )
