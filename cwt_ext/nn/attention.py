"""Temporal pattern attention (Shih, Sun and Lee, Machine Learning 108, 2019)."""

import torch
from torch import Tensor, nn

from cwt_ext import _torch_compat
from cwt_ext.nn.arguments import check_flag, check_size


class TemporalPatternAttention(nn.Module):
    """Summarise a recurrent layer's outputs by attending to its units rather than to its steps.

    With `S` the (hidden, window - 1) matrix of the states before the last, and `h` the last:

        P = S C                      each unit's history through each filter
        a = sigmoid(P W_a h)         one weight per unit; they need not add up to 1
        y = W_y (W_h h + W_v P^T a)

    Args:
        hidden_size: The width of the states; twice the layer's if it is bidirectional.
        window: The number of states given, the last one included.
        output_size: The width of `y`; by default `hidden_size`.
        filters: The number of columns of `C`.
        batch_first: Whether the states are (batch, window, hidden) or (window, batch, hidden).
    """

    def __init__(
        self,
        hidden_size: int,
        window: int,
        output_size: int | None = None,
        filters: int = 32,
        batch_first: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        output_size = hidden_size if output_size is None else output_size
        check_size("hidden_size", hidden_size)
        check_size("window", window)
        check_size("output_size", output_size)
        check_size("filters", filters)
        check_flag("batch_first", batch_first)
        if window < 2:
            raise ValueError("window must be at least 2: attention needs a state before the last")
        self.hidden_size = hidden_size
        self.window = window
        self.batch_first = batch_first

        def matrix(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False, device=device, dtype=dtype)

        self.filters = matrix(window - 1, filters)  # C, transposed
        self.score = matrix(hidden_size, filters)  # W_a
        self.from_state = matrix(hidden_size, hidden_size)  # W_h
        self.from_context = matrix(filters, hidden_size)  # W_v
        self.output = matrix(hidden_size, output_size)  # W_y

    def forward(self, states: Tensor) -> Tensor:
        """Return `y`, (batch, output_size). Unbatched states are (window, hidden)."""
        last, patterns, weights = self._attend(states)
        context = (weights.unsqueeze(-1) * patterns).sum(-2)
        return self.output(self.from_state(last) + self.from_context(context))

    def attention_weights(self, states: Tensor) -> Tensor:
        """Return `a`, (batch, hidden_size): how much each unit's history counts, from 0 to 1."""
        return self._attend(states)[2]

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, window={self.window}, batch_first={self.batch_first}"

    def _attend(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        by_row = states.transpose(0, 1) if states.dim() == 3 and not self.batch_first else states
        if by_row.dim() > 1 and isinstance(by_row.shape[-2], torch.SymInt):
            # Export may not know the length of a slice such as `output[-window:]`.
            _torch_compat.check_size(by_row.shape[-2] == self.window)
        if by_row.dim() > 3 or by_row.shape[-2:] != (self.window, self.hidden_size):
            raise RuntimeError(
                f"Expected {self.window} states of {self.hidden_size} units with "
                f"batch_first={self.batch_first}, got shape {list(states.shape)}"
            )
        last = by_row[..., -1, :]
        patterns = self.filters(by_row[..., :-1, :].mT)
        weights = (patterns * self.score(last).unsqueeze(-2)).sum(-1).sigmoid()
        return last, patterns, weights
