"""The CPU kernels: allocate what they write and call them. Satisfies `Kernels`."""

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cwt_ext import _cpu
from cwt_ext._torch_compat import TORCH_LIBRARY
from cwt_ext.backends.native.buffers import (
    arguments,
    empty_gradients,
    weighted_firings,
)
from cwt_ext.backends.types import Call, Gradients, GradOutputs, LayerConfig, NeedsInputGrad, Result

instruction_set = _cpu.instruction_set

if limit := os.environ.get("CWT_CPU_ISA"):
    _cpu.limit_instruction_set(limit)

#: False if torch was built without OpenMP; the kernels then run on one thread.
threaded: bool = _cpu.borrow_threads_of(TORCH_LIBRARY)

_RECYCLED_SIZE = _cpu.RECYCLED_SIZE
_RESERVE_DTYPES = {torch.bfloat16: torch.float32}  # where it is not the input's


def forward(call: Call, save: bool) -> tuple[Result, Tensor | None]:
    input, batch_sizes, h0, c0, weights, _, clock = arguments(call)
    reserve = (
        _empty(input, _reserve_size(call), dtype=_RESERVE_DTYPES.get(input.dtype)) if save else None
    )
    run = forward_of(call.config, call.layers)
    return Result(*run(input, batch_sizes, h0, c0, weights, clock, reserve, None)), reserve


def backward(
    call: Call, reserve: Tensor, grad_outputs: GradOutputs, needs_input_grad: NeedsInputGrad
) -> Gradients:
    gradients = empty_gradients(call, needs_input_grad, lambda input: _empty(input, *input.shape))
    tensors = reserve, *grad_outputs, *gradients
    _cpu.backward(
        _native(call.config), *arguments(call), call.layers, *tensors, torch.get_num_threads()
    )
    return gradients


def empty_reserve(call: Call) -> Tensor:
    return call.input.new_empty(_reserve_size(call), dtype=_RESERVE_DTYPES.get(call.input.dtype))


def packed_weights(dtype: torch.dtype) -> _cpu.PackedWeights:
    return _cpu.PackedWeights(str(dtype).removeprefix("torch."))


def inference_of(
    config: LayerConfig, layers: int, weights: Sequence[Tensor], packed: _cpu.PackedWeights
) -> Callable[..., tuple[Tensor, Tensor, Any]]:
    """Return a frozen stack as a function of (input, h0, c0, clock, batch_first, threads)."""
    return partial(_cpu.infer, _native(config), weights, config.directions, layers, packed)


def threads() -> int:
    """How many threads a large call would get now."""
    return _cpu.threads_granted(torch.get_num_threads())


def products() -> dict[str, str]:
    """The number format that this processor multiplies in, for each that can be asked for."""
    asked = ("bfloat16", "frozen float32", "frozen bfloat16", "frozen int8")
    return dict(zip(asked, _cpu.products(), strict=True))


@lru_cache(maxsize=256)
def forward_of(config: LayerConfig, layers: int) -> Callable[..., tuple[Tensor, Tensor, Any]]:
    """Return the forward pass of a stack, on tensors that are plain memory.

    A streaming step spends longer in Python than in C++, so all that can be is settled here.
    """
    native, directions, hidden = _native(config), config.directions, config.hidden_size
    states, width, has_c = layers * directions, directions * hidden, config.cell == "lstm"

    def run(
        input: Tensor,
        batch_sizes: Tensor | None,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
        clock: int,
        reserve: Tensor | None,
        packed: _cpu.PackedWeights | None,
    ) -> tuple[Tensor, Tensor, Any]:
        if batch_sizes is None:
            steps, batch, _ = input.shape
            small = steps * batch * width < _RECYCLED_SIZE
            output = (
                input.new_empty(steps, batch, width)
                if small
                else _empty(input, steps, batch, width)
            )
        else:
            output, batch = _empty(input, len(input), width), int(batch_sizes[0])
        h_n = input.new_empty(states, batch, hidden)
        c_n = torch.empty_like(h_n) if has_c else None
        _cpu.forward(
            native,
            input,
            batch_sizes,
            h0,
            c0,
            weights,
            directions,
            clock,
            layers,
            output,
            h_n,
            c_n,
            reserve,
            packed,
            torch.get_num_threads(),
        )
        return output, h_n, c_n

    return run


def _reserve_size(call: Call) -> int:
    config, layers = call.config, call.layers
    size = config.directions * weighted_firings(call, _record_widths(config, call.h0 is not None))
    if layers <= 1:
        return size
    output = math.prod(call.input.shape[:-1]) * config.directions * config.hidden_size
    return layers * (size + output) - output


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    if math.prod(shape) < _RECYCLED_SIZE:
        return like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=dtype)
    return _cpu.new_tensor(shape, 8 * (dtype or like.dtype).itemsize)


@lru_cache(maxsize=256)
def _native(config: LayerConfig) -> _cpu.LayerConfig:
    return _cpu.LayerConfig(config.cell, config.periods, config.group_sizes, config.hold)


@lru_cache(maxsize=256)
def _record_widths(config: LayerConfig, has_state: bool) -> list[tuple[int, int]]:
    return _cpu.record_widths(_native(config), has_state)
