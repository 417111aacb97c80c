"""The tensors that the CPU and CUDA modules read and write."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Gradients, NeedsInputGrad, Result


def arguments(call: Call) -> tuple[Any, ...]:
    """Return what a `Problem` is built from, after its config."""
    config, input, batch_sizes, h0, c0, weights, clock = call
    # The modules see memory alone, and so not torch's lazy negation.
    return (
        input.resolve_neg(),
        batch_sizes,
        None if h0 is None else h0.resolve_neg(),
        None if c0 is None else c0.resolve_neg(),
        [weight.resolve_neg().contiguous() for weight in weights],
        config.directions,
        clock,
    )


def empty_result(call: Call, batch: Any) -> Result:
    """Allocate what a forward pass returns."""
    config, input = call.config, call.input
    hidden, directions = config.hidden_size, config.directions
    output = input.new_empty(*input.shape[:-1], directions * hidden)
    h_n = input.new_empty(directions, batch, hidden)
    return Result(output, h_n, torch.empty_like(h_n) if config.cell == "lstm" else None)


def weighted_firings(input: Tensor, batch: int, widths: Iterable[tuple[int, int]]) -> int:
    """Sum, over (period, width) pairs, the width times the most firings of all the batch's rows.

    That bound holds at any clock and for any lengths of packed rows.
    """
    rows = input.shape[0] * (batch if input.dim() == 3 else 1)
    return sum([((rows - batch) // period + batch) * width for period, width in widths])


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor) if tensor.is_contiguous() else tensor.new_empty(tensor.shape)


def empty_gradients(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: Sequence[Tensor],
    needs_input_grad: NeedsInputGrad,
    like_input: Callable[[Tensor], Tensor] = dense_like,
) -> Gradients:
    return Gradients(
        like_input(input) if needs_input_grad.input else None,
        dense_like(h0) if needs_input_grad.state and h0 is not None else None,
        dense_like(c0) if needs_input_grad.state and c0 is not None else None,
        [*map(dense_like, weights)] if needs_input_grad.weights else [],
    )
