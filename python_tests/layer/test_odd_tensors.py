"""Tensors whose memory does not hold their values, in the place of every operand."""

import pytest
import torch
from layer_helpers import tensors
from torch.utils._pytree import tree_map, tree_map_only

from cwt_ext import CWTLSTM, LSTM


class Wrapper(torch.Tensor):
    """Has no storage, as DTensor and quantized weights have none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **layout)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)


def with_offset(tensor):
    return torch.stack([tensor, tensor])[1]


def escaped(tensor):
    kept = []
    torch.func.grad(lambda t: kept.append(t + 0) or t.sum())(tensor)
    return kept[0]


DISGUISES = {
    "wrapped": lambda tensor: Wrapper(with_offset(tensor)),
    "negated": lambda tensor: torch._neg_view(-tensor),
    "escaped from a transform": escaped,
}
LAYERS = {"dense": lambda: LSTM(3, 6), "clockwork": lambda: CWTLSTM(3, 6)}


@pytest.mark.parametrize("operand", ["input", "h0", "c0", "weight_ih_l0", "bias_hh_l0"])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_any_operand(kind, disguise, operand):
    layer = LAYERS[kind]()
    plain = {"input": torch.randn(5, 2, 3), "h0": torch.randn(1, 2, 6), "c0": torch.randn(1, 2, 6)}
    plain |= layer.state_dict()

    def evaluate(input, h0, c0, **weights):
        return tensors(torch.func.functional_call(layer, weights, (input, (h0, c0))))

    odd = plain | {operand: DISGUISES[disguise](plain[operand])}
    torch.testing.assert_close(evaluate(**odd), evaluate(**plain))


@pytest.mark.parametrize("where", ["gradients", "saved tensors"])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("kind", LAYERS)
def test_whatever_backward_is_given(kind, disguise, where):
    layer, x = LAYERS[kind](), torch.randn(5, 2, 3)
    grads = [torch.randn_like(part) for part in tensors(layer(x))]
    expected = torch.autograd.grad(tensors(layer(x)), layer.parameters(), grads)
    if where == "gradients":
        results, grads = tensors(layer(x)), tree_map(DISGUISES[disguise], grads)
    else:
        odd = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: odd.append(tensor.detach()) or len(odd) - 1, lambda index: odd[index]
        ):
            results = tensors(layer(x))
        odd[:] = map(DISGUISES[disguise], odd)
    torch.testing.assert_close(torch.autograd.grad(results, layer.parameters(), grads), expected)
