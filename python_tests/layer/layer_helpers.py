import copy

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from cwt_ext import CWTLSTM, ClockworkRNN

# Between them: repeated, unsorted and coprime periods, no backbone, and every cell.
VARIANTS = {
    "reset": {"kind": CWTLSTM, "periods": (1, 2, 1)},
    "reset-coprime": {"kind": CWTLSTM, "periods": (3, 2)},
    "hold": {"kind": CWTLSTM, "periods": (4, 1, 3), "dormant": "hold"},
    "tanh": {"kind": ClockworkRNN, "periods": (1, 2, 4)},
    "relu": {"kind": ClockworkRNN, "periods": (2, 1), "nonlinearity": "relu"},
}


def tensors(result):
    """The output, h and any c of what a layer returned."""
    output, state = result
    output = output.data if isinstance(output, PackedSequence) else output
    return [output, *state] if isinstance(state, tuple) else [output, state]


def loss_of(result):
    """A scalar whose gradient differs for every element of the result."""
    return sum(
        (t * torch.arange(t.numel(), device=t.device, dtype=t.dtype).cos().view(t.shape)).sum()
        for t in tensors(result)
    )


def with_gradients(result, *sources):
    return [*tensors(result), *torch.autograd.grad(loss_of(result), sources)]


def on_reference(layer):
    twin = copy.deepcopy(layer)
    twin.backend = "reference"
    return twin


def random_state(layer, batch):
    """An initial state that wants gradients: what the layer takes, and its tensors."""
    like = layer.all_weights[0][0]
    shape = (len(layer.all_weights), batch, layer.hidden_size)
    parts = [like.new_empty(shape).normal_().requires_grad_() for _ in range(2)]
    return (tuple(parts), parts) if isinstance(layer, CWTLSTM) else (parts[0], parts[:1])


def assert_same(actual, expected):
    """Equal up to float64 rounding."""
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-11)


def module_info(module):
    common_modules = pytest.importorskip("torch.testing._internal.common_modules")
    return next(info for info in common_modules.module_db if info.module_cls is module)
