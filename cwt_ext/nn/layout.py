"""From the layouts that torch's layers take to the backends' one, and back again.

A streaming step spends about as long in Python as in the kernels, so the usual case makes few
calls, and whatever is rare or an error is decided out of line.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cwt_ext.backends.types import Result
from cwt_ext.nn import inputs

Input = Tensor | PackedSequence


def time_major(
    layer: Any, input: Input, h: Tensor | None, c: Tensor | None, weight: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, int, int]:
    """Check a call. Return its input, batch sizes, h, c, steps and batch, as backends take them."""
    batch_sizes = order = None
    if isinstance(input, PackedSequence):
        x, batch_sizes, order, _ = input
        steps, batch, width = inputs.packed_shape(input)
    else:
        x = input
        if not isinstance(x, Tensor) or x.dim() != 3:
            x, h, c = inputs.add_batch(x, h, c)
        elif layer.batch_first:
            x = x.transpose(0, 1)
        steps, batch, width = x.shape

    dtype, device = x.dtype, x.device
    if width != layer.input_size or steps == 0 or dtype != weight.dtype or device != weight.device:
        inputs.check_input(x, steps, layer.input_size, weight)
    if h is not None:
        count, size = layer.num_layers * (2 if layer.bidirectional else 1), layer.hidden_size
        shape = (count, batch, layer.proj_size or size)
        if h.shape != shape or h.dtype != dtype or h.device != device:
            inputs.check_state("h0", h, shape, weight)
        shape = (count, batch, size)
        if c is not None and (c.shape != shape or c.dtype != dtype or c.device != device):
            inputs.check_state("c0", c, shape, weight)
        if order is not None:
            h, c = h.index_select(1, order), None if c is None else c.index_select(1, order)
    return x, batch_sizes, h, c, steps, batch


def like_input(layer: Any, input: Input, result: Result) -> tuple[Any, Tensor, Any]:
    """Return the output, h and c, laid out as `input` was."""
    y, h, c = result
    if isinstance(input, PackedSequence):
        if (order := input.unsorted_indices) is not None:
            h, c = h.index_select(1, order), None if c is None else c.index_select(1, order)
        return PackedSequence(y, *input[1:]), h, c
    if input.dim() == 2:
        return y.squeeze(1), h.squeeze(1), None if c is None else c.squeeze(1)
    return y.transpose(0, 1) if layer.batch_first else y, h, c


def time_major_resets(layer: Any, input: Input, resets: Any, batch: int) -> Tensor:
    """Check `resets`, and return it as (steps, batch), with packed rows in their sorted order."""
    if not isinstance(input, PackedSequence):
        inputs.check_resets(resets, input.shape[:-1])
        return resets[:, None] if input.dim() == 2 else resets.T if layer.batch_first else resets
    if isinstance(resets, PackedSequence):
        inputs.check_packed_alike(resets, input)
        resets = resets.data
    inputs.check_resets(resets, input.data.shape[:-1])
    alive = _alive_rows(input.batch_sizes, batch).to(resets.device)
    return torch.zeros_like(alive).masked_scatter(alive, resets)


def row_lengths(input: Input, steps: int, batch: int) -> int | Tensor:
    """The length of each packed row, in their sorted order, or the one that they all have."""
    if not isinstance(input, PackedSequence):
        return steps
    if not torch.compiler.is_compiling() and len(input.data) == steps * batch:
        return steps
    return _alive_rows(input.batch_sizes, batch).sum(0)


def _alive_rows(batch_sizes: Tensor, batch: int) -> Tensor:
    """Which packed rows reach each step, as (steps, batch)."""
    return torch.arange(batch, device="cpu") < batch_sizes[:, None]


def sorted_clock(input: Input, clock: int | Tensor) -> int | Tensor:
    """Put the clock of each packed row in their sorted order."""
    return _reordered(clock, input.sorted_indices) if isinstance(input, PackedSequence) else clock


def unsorted_clock(input: Input, clock: int | Tensor) -> int | Tensor:
    return _reordered(clock, input.unsorted_indices) if isinstance(input, PackedSequence) else clock


def _reordered(clock: int | Tensor, order: Tensor | None) -> int | Tensor:
    if order is None or not isinstance(clock, Tensor) or clock.dim() == 0:
        return clock
    return clock[order.to(clock.device)]
