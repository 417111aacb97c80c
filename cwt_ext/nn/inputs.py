"""Checks of what a layer is called with. Errors have the types that `nn.LSTM` gives them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cwt_ext.ops.precision import autocast_dtype


def add_batch(
    x: Tensor, h: Tensor | None, c: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a Tensor or a PackedSequence, got {type(x).__name__}")
    if x.dim() != 2:
        raise ValueError(f"Expected input to be 2D or 3D, got {x.dim()}D instead")
    for state in (h, c):
        if state is not None and state.dim() != 2:
            raise RuntimeError(
                f"For unbatched 2-D input, the state should also be 2-D, got {state.dim()}-D"
            )
    return x[:, None], None if h is None else h[:, None], None if c is None else c[:, None]


def check_input(x: Tensor, steps: int, input_size: int, weight: Tensor) -> None:
    _check_device("input", x, weight)
    if not _dtype_fits(x, weight):
        raise ValueError(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({weight.dtype}). "
            f"Convert input: input.to({weight.dtype}), or convert model: model.to({x.dtype})"
        )
    if x.shape[-1] != input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, got {x.shape[-1]}"
        )
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0")


def split_state(hx: Any, pair: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return h0 and c0. Only the LSTM takes a `pair`."""
    if hx is None:
        return None, None
    if not pair:
        if not isinstance(hx, Tensor):
            raise TypeError(f"hx must be a Tensor, got {type(hx).__name__}")
        return hx, None
    if isinstance(hx, (tuple, list, Tensor)) and len(hx) == 2:  # nn.LSTM takes a stacked pair too
        h, c = hx
        if isinstance(h, Tensor) and isinstance(c, Tensor):
            return h, c
    raise RuntimeError("hx must be None or a pair of tensors, (h0, c0)")


def check_resets(resets: Any, shape: torch.Size) -> None:
    if not isinstance(resets, Tensor) or resets.dtype != torch.bool:
        given = resets.dtype if isinstance(resets, Tensor) else type(resets).__name__
        raise TypeError(f"resets must be a tensor of torch.bool, got {given}")
    if resets.shape != shape:
        raise RuntimeError(
            f"resets must be laid out like the input, as {list(shape)}, got {list(resets.shape)}"
        )


def check_packed_alike(resets: PackedSequence, input: PackedSequence) -> None:
    if not torch.compiler.is_compiling() and _packing(resets) != _packing(input):
        raise RuntimeError("resets must be packed with the input's lengths, in the same order")


def _packing(packed: PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = packed.batch_sizes.tolist(), packed.sorted_indices
    return sizes, [*range(sizes[0])] if order is None else order.tolist()


def packed_shape(packed: PackedSequence) -> tuple[int, int, int]:
    data, sizes = packed.data, packed.batch_sizes
    if data.dim() != 2:
        raise RuntimeError(f"packed input must have 2 dimensions, got {data.dim()}")
    if not torch.compiler.is_compiling() and (
        len(sizes) == 0 or sizes.sum() != len(data) or sizes[-1] < 1 or (sizes.diff() > 0).any()
    ):
        raise RuntimeError(
            f"batch_sizes must be positive, never rise, and add up to the {len(data)} packed rows"
        )
    return len(sizes), int(sizes[0]), data.shape[1]


def _dtype_fits(tensor: Tensor, weight: Tensor) -> bool:
    if tensor.dtype == weight.dtype:
        return True
    return tensor.is_floating_point() and autocast_dtype(weight) is not None


def _check_device(name: str, tensor: Tensor, weight: Tensor) -> None:
    if tensor.device != weight.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but the weights are on {weight.device}")


def check_state(name: str, state: Tensor, shape: tuple[int, ...], weight: Tensor) -> None:
    if state.shape != shape:
        raise RuntimeError(f"Expected hidden size {shape} for {name}, got {list(state.shape)}")
    _check_device(name, state, weight)
    if not _dtype_fits(state, weight):
        raise RuntimeError(f"{name} has dtype {state.dtype}, but the weights have {weight.dtype}")
