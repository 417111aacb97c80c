"""`stock` with its bands widened for cuDNN, and compiled. Both run on any device."""

import gc
from dataclasses import replace

import pytest
import torch
from kernel_cases import Case, on_cpu_in_double, random_case

from cwt_ext import CWTLSTM
from cwt_ext.backends import reference, stock
from cwt_ext.backends.padding import fast_widths
from cwt_ext.ops import library


def both_passes(run, call):
    parts = [part for part in run(call) if part is not None]
    leaves = [tensor for tensor in call.operands if tensor is not None]
    return [*parts, *torch.autograd.grad(sum(part.sin().sum() for part in parts), leaves)]


@pytest.mark.parametrize("seed", range(30))
def test_padding_changes_no_number(seed):
    call = on_cpu_in_double(random_case(seed).call())
    found = both_passes(lambda call: stock.run(call, padded=True), call)
    torch.testing.assert_close(found, both_passes(reference.run, call), rtol=1e-10, atol=1e-12)
    assert all(part.is_contiguous() for part in found[:2])


def test_torch_gets_the_padded_widths(monkeypatch):
    seen, layer = [], stock._torch_layer

    def watched(cell, input, batch_sizes, h0, *rest):
        seen.append((input.shape[-1], h0.shape[-1]))
        return layer(cell, input, batch_sizes, h0, *rest)

    monkeypatch.setattr(stock, "_torch_layer", watched)
    stock.run(Case((1, 2, 1), (86, 85, 85), inputs=32).call(), padded=True)
    assert seen == [(120, 200)]


@pytest.mark.parametrize(
    ("dtype", "widths", "expected"),
    [
        (torch.float32, (3, 128), (8, 128)),
        (torch.float32, (64, 129), (64, 200)),
        (torch.float32, (64, 341), (64, 344)),
        (torch.float16, (64, 100), (64, 104)),
        (torch.float16, (117, 171), (128, 256)),
        (torch.float16, (129, 683), (256, 768)),
        (torch.float16, (9, 1025), (16, 1032)),
    ],
)
def test_the_widths_that_suit_cudnn(dtype, widths, expected):
    assert fast_widths("lstm", dtype, *widths) == expected


def test_an_infinite_input_saturates_as_without_padding():
    call = replace(Case((1,), (3,)), dtype=torch.float64).call()
    call.input[1, 0, 0] = torch.inf
    expected = stock.run(call, padded=False).output
    assert expected.isfinite().all()
    torch.testing.assert_close(stock.run(call, padded=True).output, expected)


@pytest.mark.slow
def test_compiled_stock_runs_forward_once_and_keeps_nothing(monkeypatch):
    calls, torch_layer = [], stock._torch_layer
    monkeypatch.setattr(stock, "_torch_layer", lambda *a: calls.append(1) or torch_layer(*a))
    layer, x = CWTLSTM(3, 7, backend="stock"), torch.randn(5, 2, 3)

    def loss(x):
        return (layer(x)[0] * 2 + 1).square().sum()

    expected = torch.autograd.grad(loss(x), layer.parameters())
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True)
    calls.clear()
    first, second = compiled(x), compiled(-x)
    torch.testing.assert_close(torch.autograd.grad(first, layer.parameters()), expected)
    assert len(calls) == 2 and len(library._graphs) == 1
    del second
    gc.collect()
    assert not library._graphs

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        offloaded = compiled(x)
    torch.testing.assert_close(torch.autograd.grad(offloaded, layer.parameters()), expected)
