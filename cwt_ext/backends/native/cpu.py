"""The CPU kernels: allocate what they write and call them. Satisfies `Kernels`."""

import math
import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cwt_ext import _cpu
from cwt_ext._torch_compat import TORCH_LIBRARY
from cwt_ext.backends.native.buffers import (
    arguments,
    empty_gradients,
    empty_result,
    weighted_firings,
)
from cwt_ext.backends.types import Call, Gradients, GradOutputs, LayerConfig, NeedsInputGrad, Result

instruction_set = _cpu.instruction_set

if limit := os.environ.get("CWT_CPU_ISA"):
    _cpu.limit_instruction_set(limit)

#: False if torch was built without OpenMP; the kernels then run on one thread.
threaded: bool = _cpu.borrow_threads_of(TORCH_LIBRARY)

# From this many elements, malloc tends to return freed memory to the system.
_RECYCLED_SIZE = 2**16
_FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")


def forward(call: Call, save: bool) -> tuple[Result, Tensor | None]:
    result = empty_result(call, call.batch, _empty)
    reserve = _empty(_like_reserve(call.input), _reserve_size(call)) if save else None
    _cpu.forward(_native(call.config), *arguments(call), *result, reserve, torch.get_num_threads())
    return result, reserve


def backward(
    call: Call, reserve: Tensor, grad_outputs: GradOutputs, needs_input_grad: NeedsInputGrad
) -> Gradients:
    gradients = empty_gradients(call, needs_input_grad, lambda input: _empty(input, *input.shape))
    tensors = reserve, *grad_outputs, *gradients
    _cpu.backward(_native(call.config), *arguments(call), *tensors, torch.get_num_threads())
    return gradients


def empty_reserve(call: Call) -> Tensor:
    return call.input.new_empty(_reserve_size(call), dtype=_like_reserve(call.input).dtype)


def packed_weights(dtype: torch.dtype) -> _cpu.PackedWeights:
    return _cpu.PackedWeights(str(dtype).removeprefix("torch."))


@lru_cache(maxsize=256)
def inference(config: LayerConfig, layers: int) -> Callable[..., tuple[Tensor, Tensor, Any]]:
    """Return a function that runs a whole stack in one native call, which checks its tensors.

    A streaming step spends longer in Python than in C++, so all that it can is settled here.
    """
    native, directions, hidden = _native(config), config.directions, config.hidden_size
    states, width, has_c = layers * directions, directions * hidden, config.cell == "lstm"

    def infer(
        input: Tensor,
        batch_sizes: Tensor | None,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
        clock: int,
        packed: _cpu.PackedWeights | None,
    ) -> tuple[Tensor, Tensor, Any]:
        if batch_sizes is None:
            steps, batch, _ = input.shape
            output = _empty(input, steps, batch, width)
        else:
            output, batch = _empty(input, len(input), width), int(batch_sizes[0])
        h_n = input.new_empty(states, batch, hidden)
        c_n = torch.empty_like(h_n) if has_c else None
        _cpu.infer(
            native,
            input,
            batch_sizes,
            h0,
            c0,
            weights,
            layers,
            directions,
            clock,
            output,
            h_n,
            c_n,
            packed,
            torch.get_num_threads(),
        )
        return output, h_n, c_n

    return infer


def _like_reserve(input: Tensor) -> Tensor:
    return _FLOAT32 if input.dtype == torch.bfloat16 else input


def _reserve_size(call: Call) -> int:
    widths = _record_widths(call.config, call.h0 is not None)
    return call.config.directions * weighted_firings(call, widths)


def _empty(like: Tensor, *shape: int) -> Tensor:
    if math.prod(shape) < _RECYCLED_SIZE:
        return like.new_empty(*shape)
    return torch.from_dlpack(_cpu.recycled_tensor(shape, 8 * like.element_size()))


@lru_cache(maxsize=256)
def _native(config: LayerConfig) -> _cpu.LayerConfig:
    return _cpu.LayerConfig(config.cell, config.periods, config.group_sizes, config.hold)


@lru_cache(maxsize=256)
def _record_widths(config: LayerConfig, has_state: bool) -> list[tuple[int, int]]:
    return _cpu.record_widths(_native(config), has_state)
