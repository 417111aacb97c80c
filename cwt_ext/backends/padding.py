"""Widths at which cuDNN is fast, and a layer widened to them without changing its numbers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from cwt_ext.backends.types import Cell


def fast_widths(cell: Cell, dtype: torch.dtype, inputs: int, units: int) -> tuple[int, int]:
    """Return the numbers of inputs and units to pad to. See `get_algo` in torch's cudnn/RNN.cpp."""
    # Up to 192 units torch takes a kernel whose backward pass is meant for at most 128.
    if cell in ("lstm", "gru") and 128 < units <= 192 and dtype != torch.float64:
        units = 193
    # The persistent kernel needs multiples of 128, and tensor cores of 8.
    multiple = 128 if dtype == torch.float16 and 192 < units <= 1024 else 8
    return inputs + -inputs % multiple, units + -units % multiple


def widened(weights: Sequence[Tensor], inputs: int, units: int, bias: bool) -> list[Tensor]:
    """Add inputs and units that nothing reads.

    The new units copy the first one's weights. With zeros, an infinite input would make them NaN.
    """
    old_units = weights[1].shape[1]
    wide = []
    for index, weight in enumerate(weights):
        if weight.dim() == 2:
            columns = units if index % (4 if bias else 2) else inputs
            weight = pad(weight, (0, columns - weight.shape[1]))
        by_gate = weight.unflatten(0, (-1, old_units))
        copies = by_gate[:, :1].detach().expand(-1, units - old_units, *weight.shape[1:])
        wide.append(torch.cat([by_gate, copies], 1).flatten(0, 1))
    return wide
