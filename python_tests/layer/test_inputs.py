import copy
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
from layer_helpers import VARIANTS, assert_same, module_info, random_state, tensors, with_gradients
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.testing._internal.two_tensor import TwoTensor

from cwt_ext import CWTLSTM, ClockworkRNN
from cwt_ext.backends import auto_backend, native, stock


@pytest.mark.parametrize("lengths", [(7, 4, 4, 1), (2, 7, 1, 5)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_packed_row_equals_that_row_alone(build, randn, variant, lengths):
    layer = build(**VARIANTS[variant], num_layers=2, bidirectional=True)
    rows = [randn(length, 3) for length in lengths]
    state, parts = random_state(layer, len(rows))
    output, final = layer(pack_sequence(rows, enforce_sorted=lengths[0] == 7), state, clock=1)
    for index, (row, actual) in enumerate(zip(rows, unpack_sequence(output), strict=True)):
        own = [part[:, index] for part in parts]
        alone = layer(row, own if len(own) == 2 else own[0], clock=1)
        finals = [part[:, index] for part in tensors((output, final))[1:]]
        assert_same([actual, *finals], tensors(alone))


@pytest.mark.parametrize("variant", VARIANTS)
def test_strides_do_not_matter(build, randn, variant):
    layer = build(**VARIANTS[variant], batch_first=True, bidirectional=True)
    sources = randn(6, 10, 1, requires_grad=True), randn(7, 2, 1, requires_grad=True)

    def evaluate(arrange):
        x = arrange(sources[0].permute(2, 1, 0)[:, ::2, ::2].expand(4, -1, -1))
        h = arrange(sources[1].permute(1, 2, 0).expand(-1, 4, -1))
        results = tensors(layer(x, (h, h) if isinstance(layer, CWTLSTM) else h))
        grad_outputs = [
            arrange(t.new_tensor(range(len(t)))[:, None, None].expand_as(t)) for t in results
        ]
        return [
            *results,
            *torch.autograd.grad(results, [*sources, *layer.parameters()], grad_outputs),
        ]

    assert_same(evaluate(lambda t: t), evaluate(lambda t: t.contiguous()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("variant", VARIANTS)
def test_batch_0_runs_through_backward(build, randn, variant, dtype):
    layer = build(**VARIANTS[variant], bidirectional=True, dtype=dtype)
    x = randn(5, 0, 3, dtype=dtype, requires_grad=True)
    result = layer(x, random_state(layer, 0)[0])
    assert [t.shape for t in tensors(result)[:2]] == [(5, 0, 14), (2, 0, 7)]
    sum(t.sum() for t in tensors(result)).backward()
    assert x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("dormant", ["reset", "hold"])
def test_length_100_000(device, randn, dormant):
    layer = CWTLSTM(3, 8, periods=(1, 2, 4, 8), dormant=dormant, device=device)
    x = randn(100_000, 1, 3, dtype=torch.float32, requires_grad=True)
    output, _ = layer(x)
    output[-1].sum().backward()
    # The layer forgets, so the last 800 steps alone decide the end.
    layer.backend, tail = "stock", x.detach()[-800:].requires_grad_()
    expected, _ = layer(tail)
    expected[-1].sum().backward()
    torch.testing.assert_close([output[-1], x.grad[-100:]], [expected[-1], tail.grad[-100:]])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("periods", [(1,), (1, 2)])
@pytest.mark.parametrize(("kind", "function"), [(CWTLSTM, "lstm"), (ClockworkRNN, "rnn_tanh")])
def test_stock_cuts_sequences_that_cudnn_would_refuse(kind, function, periods, packed, monkeypatch):
    layer = kind(3, 7, bidirectional=True, periods=periods, backend="stock").double()
    x = torch.randn(11, 2, 3).double()
    rows = pack_sequence([x[:, 0], x[:6, 1]]) if packed else x
    expected = with_gradients(layer(rows), *layer.parameters())
    monkeypatch.setattr(stock, "_MAX_STEPS", 4)
    with mock.patch.object(torch, function, wraps=getattr(torch, function)) as spy:
        assert_same(with_gradients(layer(rows), *layer.parameters()), expected)
    assert max(len(call.args[0]) for call in spy.call_args_list) == 4


def test_a_numpy_number_of_layers_and_complex_numbers_as_in_nn_lstm():
    arguments, x = (3, 7, np.int64(2)), torch.randn(5, 2, 3, dtype=torch.complex128)
    layer, rival = (
        CWTLSTM(*arguments, dtype=x.dtype, periods=(1,)),
        nn.LSTM(*arguments, dtype=x.dtype),
    )
    layer.load_state_dict(rival.state_dict())
    assert_same(tensors(layer(x)), tensors(rival(x)))


@pytest.mark.parametrize("variant", ["reset", "tanh"])
def test_meta_tensors_give_shapes(build, variant):
    layer = build(**VARIANTS[variant], num_layers=2, bidirectional=True, device="meta")
    x = torch.empty(10**6, 4, 3, device="meta", dtype=torch.float64, requires_grad=True)
    output, h = tensors(layer(x, random_state(layer, 4)[0]))[:2]
    assert (output.shape, h.shape, output.is_meta) == ((10**6, 4, 14), (4, 4, 7), True)
    output.sum().backward()
    assert x.grad.shape == x.shape
    packed = PackedSequence(x[:5, 0], torch.tensor([3, 2]))
    assert [t.shape for t in tensors(layer(packed))[:2]] == [(5, 14), (4, 3, 7)]


@torch.no_grad()
def test_a_large_output_outlives_later_calls_and_can_be_copied_and_shared():
    layer, x = CWTLSTM(3, 64), torch.randn(64, 32, 3)
    expected = layer(x)[0].clone()
    kept = [
        layer(x)[0][:],
        torch.from_numpy(layer(x)[0].numpy()),
        layer(x)[0].share_memory_(),
        copy.deepcopy(layer(x)[0]),
        pickle.loads(pickle.dumps(layer(x)[0])),
    ]
    layer(-x)
    assert all(torch.equal(output, expected) for output in kept)


def test_torchs_default_device_does_not_matter(build, randn):
    layer, x = build(hidden_size=64), randn(32, 32, 3)
    expected = with_gradients(layer(x), *layer.parameters())
    with torch.device("meta"):
        actual = with_gradients(layer(x), *layer.parameters())
    assert_same(actual, expected)


def test_a_tensor_subclass_sees_the_layer_as_one_operator():
    layer, (a, b) = CWTLSTM(3, 7), torch.randn(2, 5, 2, 3)
    output = layer(TwoTensor(a.clone(), b.clone()))[0]
    torch.testing.assert_close([output.a, output.b], [layer(a)[0], layer(b)[0]])


PAIRS = [(CWTLSTM, nn.LSTM), (ClockworkRNN, nn.RNN)]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_torchs_own_samples(ours, theirs, device, backend):
    info = module_info(theirs)
    samples = info.module_inputs_func(info, device, torch.float64, False, training=True)
    samples = [sample for sample in samples if not sample.constructor_input.kwargs.get("proj_size")]
    assert len(samples) >= 16
    for sample in samples:
        options = sample.constructor_input.kwargs | {"device": device, "dtype": torch.float64}
        layer, rival = ours(**options, periods=(1,), backend=backend), theirs(**options)
        layer.load_state_dict(rival.state_dict())
        arguments = sample.forward_input.args
        assert_same(*(with_gradients(m(*arguments), *m.parameters()) for m in (layer, rival)))


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_torchs_own_error_samples(ours, theirs):
    info = module_info(theirs)
    samples = info.module_error_inputs_func(info, "cpu", torch.float32, False, training=True)
    assert samples
    for sample in samples:
        construct, forward = (
            sample.module_error_input.constructor_input,
            sample.module_error_input.forward_input,
        )
        with pytest.raises(sample.error_type, match=sample.error_regex):
            ours(*construct.args, **construct.kwargs, periods=(1,))(*forward.args)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


BAD_CALLS = {
    "length 0": (zeros(0, 2, 3),),
    "1-D": (zeros(3),),
    "4-D": (zeros(1, 5, 2, 3),),
    "width": (zeros(5, 2, 4),),
    "integers": (zeros(5, 2, 3, dtype=torch.int64),),
    "state batch": (zeros(5, 2, 3), (zeros(1, 1, 7), zeros(1, 1, 7))),
    "c width": (zeros(5, 2, 3), (zeros(1, 2, 7), zeros(1, 2, 6))),
    "state 2-D": (zeros(5, 2, 3), (zeros(2, 7), zeros(2, 7))),
    "state 3-D": (zeros(5, 3), (zeros(1, 1, 7), zeros(1, 1, 7))),
    "state dtype": (zeros(5, 2, 3), (zeros(1, 2, 7).double(), zeros(1, 2, 7).double())),
    "three states": (zeros(5, 2, 3), (zeros(1, 2, 7),) * 3),
    "one state": (zeros(5, 2, 3), zeros(2, 2, 7)),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_raises_what_nn_lstm_raises(case, backend):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        nn.LSTM(3, 7)(*BAD_CALLS[case])
    with pytest.raises(expected.type):
        CWTLSTM(3, 7, backend=backend)(*BAD_CALLS[case])


@pytest.mark.parametrize(
    ("width", "sizes", "message"),
    [(4, [3, 2], "input_size"), (3, [2, 3], "never rise"), (3, [3, 3], "add up")],
)
def test_bad_packed_input_is_refused(build, randn, width, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        build()(PackedSequence(randn(5, width), torch.tensor(sizes)))


def test_tensors_on_different_devices_are_refused(build, randn):
    elsewhere = torch.zeros(1, 2, 7, device="meta", dtype=torch.float64)
    with pytest.raises(RuntimeError, match="h0 is on meta"):
        build()(randn(5, 2, 3), (elsewhere, elsewhere))
    with pytest.raises(RuntimeError, match="weights are on meta"):
        build(device="meta")(randn(5, 2, 3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"periods": ()}, ValueError, "periods"),
        ({"periods": (1, 0)}, ValueError, "positive"),
        ({"periods": (1, 2**63)}, ValueError, "below 2**61"),
        ({"periods": (1, 2.0)}, TypeError, "integers"),
        ({"periods": 2}, TypeError, "sequence"),
        ({"periods": "12"}, TypeError, "integers"),
        ({"periods": (1,) * 8}, ValueError, "at least one unit"),
        ({"group_sizes": (3, 4)}, ValueError, "one entry for each"),
        ({"group_sizes": (3, 3, 3)}, ValueError, "add up"),
        ({"group_sizes": (7, 0, 0)}, ValueError, "positive"),
        ({"dormant": "sleep"}, ValueError, "'reset', 'hold'"),
        ({"backend": "cudnn"}, ValueError, "'native'"),
        ({"proj_size": 2}, ValueError, "projection mixes all groups"),
        ({"dropout": 1.5}, ValueError, "dropout"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        CWTLSTM(3, 7, **options)


def test_units_are_split_evenly_with_the_first_groups_larger():
    layer = CWTLSTM(3, 11, periods=2 ** np.arange(4))
    assert (layer.periods, layer.group_sizes) == ((1, 2, 4, 8), (3, 3, 3, 2))


def test_without_kernels_auto_uses_stock_and_native_says_why(monkeypatch):
    assert auto_backend("cpu").backend == "native"
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3)
    expected = layer(x)[0]
    monkeypatch.setattr(native, "kernels_for", lambda device: "they were not built")
    assert auto_backend("cpu") == ("stock", "they were not built")
    torch.testing.assert_close(layer(x)[0], expected)
    layer.backend = "native"
    with pytest.raises(RuntimeError, match="they were not built"):
        layer(x)
