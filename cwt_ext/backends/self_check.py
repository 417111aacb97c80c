"""The CUDA kernels against `stock` in float64, on small problems shaped like a user's call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cwt_ext.backends import stock
from cwt_ext.backends.native import autograd
from cwt_ext.backends.native.cuda import CudaKernels
from cwt_ext.backends.types import Call, LayerConfig, Result

# Of a tensor's largest error to its largest value, so that one wrong unit shows. Each is several
# times what rounding was seen to give.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}

_LONGEST_PERIOD = 8
_MOST_ROWS = 4096  # enough to share blocks on any GPU
_NAMES = ("output", "h_n", "c_n")


class Sample(NamedTuple):
    """A problem, and the settings that send it down one branch of the kernels."""

    kernels: CudaKernels
    config: LayerConfig
    inputs: int
    dtype: torch.dtype
    device: torch.device
    lengths: tuple[int, ...]  # of the batch's rows, which are packed unless all are equal
    has_state: bool

    def call(self, random: Callable[..., Tensor]) -> Call:
        config, steps, batch = self.config, self.lengths[0], len(self.lengths)
        hidden, lstm = config.hidden_size, config.cell == "lstm"
        rows = {"lstm": 4, "gru": 3}.get(config.cell, 1) * hidden
        shapes = [(rows, self.inputs), (rows, hidden), *[(rows,), (rows,)] * config.bias]
        weights = [random(*shape) / shape[-1] ** 0.5 for shape in shapes * config.directions]
        h0, c0 = (
            random(config.directions, batch, hidden) if given else None
            for given in (self.has_state, self.has_state and lstm)
        )
        if self.lengths[-1] == steps:
            return Call(config, random(steps, batch, self.inputs), None, h0, c0, weights, 3)
        counts = [sum(length > step for length in self.lengths) for step in range(steps)]
        batch_sizes = torch.tensor(counts, device="cpu")
        return Call(config, random(sum(counts), self.inputs), batch_sizes, h0, c0, weights, 3)


def samples(kernels: CudaKernels, call: Call) -> Iterator[Sample]:
    """Between them: both kinds of product, inference in windows, and the call's own batch."""
    config, input = call.config, call.input
    if max(config.periods) > _LONGEST_PERIOD:  # so that every band fires
        order = sorted({1, *config.periods})
        config = config._replace(periods=tuple(1 + order.index(p) for p in config.periods))
    steps = 2 * max(config.periods) + 3
    like = partial(
        Sample, config=config, inputs=input.shape[-1], dtype=input.dtype, device=input.device
    )
    ragged = (*[steps] * 6, steps - 1, steps - 2, 2, 2, 1)
    with_cublas = kernels._replace(min_cublas_product=0, min_scratch_bytes=0)
    yield like(with_cublas, lengths=ragged, has_state=True)
    yield like(kernels._replace(min_cublas_product=2**62), lengths=(steps,) * 3, has_state=True)
    yield like(kernels, lengths=(5,) * min(call.batch, _MOST_ROWS), has_state=False)


def fault(sample: Sample) -> str | None:
    """Say what the kernels get wrong in either pass, or in inference, if anything."""
    generator = torch.Generator(sample.device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=sample.device, dtype=sample.dtype)

    call = sample.call(random)
    # Rounding can move a ReLU across zero, where its gradient jumps.
    cell = "tanh" if call.config.cell == "relu" else call.config.cell
    smooth = call._replace(config=call.config._replace(cell=cell))
    with torch.no_grad():
        inferred = stock.run(call.detached(torch.float64))
    grads = [random(*part.shape) for part in inferred if part is not None]
    expected = _results(stock.run, smooth.detached(torch.float64), grads) | _inferred(inferred)
    try:
        found = _results(partial(autograd.run, kernels=sample.kernels), smooth, grads)
        found |= _inferred(sample.kernels.forward(call, False)[0])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as failure:
        return str(failure)

    rounded = sample.kernels.tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    single = sample.dtype == torch.float32
    tolerance = TOLERANCES[torch.float16 if single and rounded else sample.dtype]
    for name, exact in expected.items():
        # The floor is for a lone value that happens to cancel.
        error = float((found[name] - exact).abs().max() / exact.abs().max().clamp(min=0.25))
        if not error <= tolerance:
            return f"{name} is off by {error:.1e}, where {tolerance:.0e} is allowed"
    return None


def _results(run: Callable[[Call], Result], call: Call, grads: list[Tensor]) -> dict[str, Tensor]:
    call = call.detached()
    names = ["the input", "h0", "c0", *(f"weight {index}" for index in range(len(call.weights)))]
    leaves = {
        f"the gradient of {name}": tensor.requires_grad_()
        for name, tensor in zip(names, call.operands, strict=True)
        if tensor is not None
    }
    parts = [part for part in run(call) if part is not None]
    grads = [grad.to(call.input.dtype) for grad in grads]
    found = torch.autograd.grad(parts, [*leaves.values()], grads, materialize_grads=True)
    values = [*(part.detach() for part in parts), *found]
    return dict(zip([*_NAMES[: len(parts)], *leaves], values, strict=True))


def _inferred(result: Result) -> dict[str, Tensor]:
    pairs = zip(_NAMES, result, strict=True)
    return {f"{name} in inference": part for name, part in pairs if part is not None}
