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
from cwt_ext.backends.native.buffers import arguments, empty_gradients, weighted_firings
from cwt_ext.backends.types import Call, Gradients, GradOutputs, LayerConfig, NeedsInputGrad, Result

instruction_set = _cpu.instruction_set

if limit := os.environ.get("CWT_CPU_ISA"):
    _cpu.limit_instruction_set(limit)

_cpu.borrow_threads_of(TORCH_LIBRARY)  # without OpenMP there, the kernels run on one thread

_RECYCLED_SIZE = _cpu.RECYCLED_SIZE


def forward(call: Call, save: bool) -> tuple[Result, Tensor | None]:
    input, batch_sizes, h0, c0, weights, _, clock = arguments(call)
    passes = _passes_for(call)
    reserve = passes.new_reserve(input, call.batch, h0 is not None) if save else None
    return Result(*passes.forward(input, batch_sizes, h0, c0, weights, clock, reserve)), reserve


def backward(
    call: Call, reserve: Tensor, grad_outputs: GradOutputs, needs_input_grad: NeedsInputGrad
) -> Gradients:
    input, batch_sizes, h0, c0, weights, _, clock = arguments(call)
    return _passes_for(call).backward(
        input, batch_sizes, h0, c0, weights, clock, reserve, grad_outputs, needs_input_grad
    )


def empty_reserve(call: Call) -> Tensor:
    size = _passes_for(call).reserve_size(call.input, call.batch, call.h0 is not None)
    return call.input.new_empty(size, dtype=torch.promote_types(call.input.dtype, torch.float32))


def packed_weights(dtype: torch.dtype) -> _cpu.PackedWeights:
    return _cpu.PackedWeights(str(dtype).removeprefix("torch."))


def threads() -> int:
    """How many threads a large call would get now."""
    return _cpu.threads_granted(torch.get_num_threads())


def products() -> dict[str, str]:
    """The number format that this processor multiplies in, for each that can be asked for."""
    asked = ("bfloat16", "frozen float32", "frozen bfloat16", "frozen int8")
    return dict(zip(asked, _cpu.products(), strict=True))


class Passes:
    """The passes of a stack, on tensors that are plain memory.

    A small call spends longer in Python than in C++, so all that can be is settled here. A
    `lowered` stack gives bfloat16, and takes float32 beside it.
    """

    def __init__(self, config: LayerConfig, layers: int, lowered: bool = False) -> None:
        self.config, self.layers, self.lowered = config, layers, lowered
        self._native = _cpu.LayerConfig(
            config.cell, config.periods, config.group_sizes, config.hold
        )
        self._dtype = torch.bfloat16 if lowered else None
        self._directions, self._hidden = config.directions, config.hidden_size
        self._record_widths = [_cpu.record_widths(self._native, given) for given in (False, True)]

    def reserve_size(self, input: Tensor, batch: int, has_state: bool) -> int:
        size = self._directions * weighted_firings(input, batch, self._record_widths[has_state])
        if self.layers <= 1:  # none, where only the size is asked for
            return size
        output = math.prod(input.shape[:-1]) * self._directions * self._hidden
        return self.layers * (size + output) - output

    def new_reserve(self, input: Tensor, batch: int, has_state: bool) -> Tensor:
        size = self.reserve_size(input, batch, has_state)
        return _empty(input, size, dtype=torch.float32 if self.lowered else None)

    def forward(
        self,
        input: Tensor,
        batch_sizes: Tensor | None,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
        clock: int,
        reserve: Tensor | None = None,
        packed: _cpu.PackedWeights | None = None,
    ) -> tuple[Tensor, Tensor, Any]:
        directions, hidden, layers = self._directions, self._hidden, self.layers
        *rows, _ = input.shape
        batch = rows[1] if batch_sizes is None else int(batch_sizes[0])
        output = _empty(input, *rows, directions * hidden, dtype=self._dtype)
        h_n = output.new_empty(layers * directions, batch, hidden)
        c_n = torch.empty_like(h_n) if self.config.cell == "lstm" else None
        _cpu.forward(
            self._native,
            input,
            batch_sizes,
            h0,
            c0,
            weights,
            directions,
            clock,
            layers,
            self.lowered,
            output,
            h_n,
            c_n,
            reserve,
            packed,
            torch.get_num_threads(),
        )
        return output, h_n, c_n

    def backward(
        self,
        input: Tensor,
        batch_sizes: Tensor | None,
        h0: Tensor | None,
        c0: Tensor | None,
        weights: Sequence[Tensor],
        clock: int,
        reserve: Tensor,
        grad_outputs: Sequence[Tensor | None],
        needs_input_grad: NeedsInputGrad,
    ) -> Gradients:
        gradients = empty_gradients(input, h0, c0, weights, needs_input_grad, _like_input)
        _cpu.backward(
            self._native,
            input,
            batch_sizes,
            h0,
            c0,
            weights,
            self._directions,
            clock,
            self.layers,
            self.lowered,
            reserve,
            *grad_outputs,
            *gradients,
            torch.get_num_threads(),
        )
        return gradients

    def frozen(
        self, weights: Sequence[Tensor], packed: _cpu.PackedWeights
    ) -> Callable[..., tuple[Tensor, Tensor, Any]]:
        """Return inference as a function of (input, h0, c0, clock, batch_first, threads)."""
        return partial(_cpu.infer, self._native, weights, self._directions, self.layers, packed)


passes_of = lru_cache(maxsize=256)(Passes)


def _passes_for(call: Call) -> Passes:
    return passes_of(call.config, call.layers, call.input.dtype == torch.bfloat16)


def _like_input(input: Tensor) -> Tensor:
    return _empty(input, *input.shape)


def _empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    if math.prod(shape) < _RECYCLED_SIZE:
        return like.new_empty(*shape) if dtype is None else like.new_empty(*shape, dtype=dtype)
    return _cpu.new_tensor(shape, 8 * (dtype or like.dtype).itemsize)
