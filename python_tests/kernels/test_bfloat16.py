"""bfloat16 through the layers: under autocast, and as a layer's own dtype."""

import copy

import pytest
import torch
from kernel_checks import assert_near, loss_after_training
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from cwt_ext import CWTLSTM, _cpu, accelerate
from cwt_ext._torch_compat import has_amx
from cwt_ext.backends.native import cpu


@pytest.fixture
def kernel_dtypes(monkeypatch):
    """The dtypes of the input and the weights in each call of the kernels."""
    seen, forward = [], _cpu.forward

    def record(config, input, batch_sizes, h0, c0, weights, *rest):
        seen.append((input.dtype, weights[0].dtype))
        forward(config, input, batch_sizes, h0, c0, weights, *rest)

    monkeypatch.setattr(_cpu, "forward", record)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_reach_the_kernels_unconverted(kernel_dtypes, dtype):
    layer, input = CWTLSTM(3, 8, dtype=dtype), torch.randn(4, 2, 3, dtype=dtype).requires_grad_()
    with torch.autocast("cpu", enabled=dtype == torch.float32):
        output = layer(input)[0]
    output.sum().backward()
    assert kernel_dtypes == [(dtype, dtype)]
    assert output.dtype == torch.bfloat16
    assert input.grad.dtype == layer.weight_hh_l0.grad.dtype == dtype


def test_autocast_gives_the_same_numbers_for_an_input_that_is_cast_first():
    layer, input = CWTLSTM(19, 8, 2, bidirectional=True), torch.randn(4, 5, 19).requires_grad_()

    def results(given):
        with torch.autocast("cpu"):
            output = layer(given)[0]
        return output, *torch.autograd.grad(output.sum(), [input, *layer.parameters()])

    torch.testing.assert_close(results(input), results(input.bfloat16()), rtol=0, atol=0)


def test_float32_beside_bfloat16_is_refused_without_autocast():
    layer, input = CWTLSTM(3, 8, periods=(1,)), torch.randn(4, 2, 3).bfloat16()
    with pytest.raises(ValueError, match="does not match weight dtype"):
        layer(input)
    with pytest.raises(RuntimeError, match="h0 has dtype"):
        layer.bfloat16()(input, torch.zeros(2, 1, 2, 8).unbind())


@pytest.mark.parametrize("packed", [False, True])
def test_a_stack_under_autocast_is_near_float32(packed):
    torch.manual_seed(0)
    layer, input = CWTLSTM(40, 96, 3, bidirectional=True), torch.randn(8, 3, 40)
    input = pack_padded_sequence(input, [8, 5, 2]) if packed else input
    state = torch.randn(2, 6, 3, 96).requires_grad_()

    def results(autocast):
        with torch.autocast("cpu", enabled=autocast):
            output = layer(input, state.unbind())[0]
        output = (output.data if packed else output).float()
        return output, *torch.autograd.grad(output.square().sum(), [state, *layer.parameters()])

    assert_near(results(True), results(False), 0.02)


@pytest.mark.parametrize("weights_follow", [False, True])
@pytest.mark.parametrize("decades", [0, 6])
def test_many_rows_are_as_precise_as_bfloat16_weights(decades, weights_follow):
    """Enough rows for integers to stand in, on processors with no instruction for bfloat16."""
    torch.manual_seed(0)
    layer, units = CWTLSTM(128, 128, periods=(1,)), torch.logspace(-decades / 2, decades / 2, 128)
    input = (torch.randn(400, 4, 128) * units).bfloat16().float()
    with torch.no_grad():
        layer.weight_ih_l0 /= units if weights_follow else 1
        exact = layer(input)[0]
        rounded = copy.deepcopy(layer).bfloat16().float()(input)[0].bfloat16()
        with torch.autocast("cpu"):
            output = layer(input)[0]
    slack = 1.5 if cpu.products()["bfloat16"] == "bfloat16" else 1  # which rounds h too
    assert (output - exact).norm() <= slack * (rounded - exact).norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_among_many_rows_a_value_that_is_not_finite_stays_in_its_own(value):
    torch.manual_seed(0)
    layer, input = CWTLSTM(64, 64, periods=(1,)), torch.randn(400, 4, 64)
    input[7, 2, 5] = value
    with torch.no_grad():
        exact = layer(input)[0]
        with torch.autocast("cpu"):
            output = layer(input)[0]
    torch.testing.assert_close(output.float(), exact, atol=0.02, rtol=0, equal_nan=True)


@pytest.mark.slow
def test_training_on_many_rows_reaches_float32s_loss():
    exact, mixed = (loss_after_training(autocast, steps=48) for autocast in (False, True))
    assert exact < 0.2
    assert mixed < 1.1 * exact


def test_second_derivatives_under_autocast():
    torch.manual_seed(0)
    layer, input = CWTLSTM(3, 8), torch.randn(4, 2, 3).requires_grad_()

    def penalty_gradient(autocast):
        with torch.autocast("cpu", enabled=autocast):
            output = layer(input)[0]
        (slope,) = torch.autograd.grad(output.sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight_ih_l0)[0]

    torch.testing.assert_close(penalty_gradient(True), penalty_gradient(False), atol=0.02, rtol=0)


@pytest.mark.skipif(has_amx(), reason="torch's LSTM is left to use AMX")
@pytest.mark.parametrize("state_dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_accelerated_layers_have_torchs_dtypes(kernel_dtypes, kind, input_dtype, state_dtype):
    torch.manual_seed(0)
    theirs = kind(3, 8, 2)
    # On unpacked rows torch's LSTM fails under autocast unless the processor has bfloat16.
    input = pack_padded_sequence(torch.randn(4, 2, 3, dtype=input_dtype), [4, 2])
    state = state_dtype and torch.randn(2, 2, 8, dtype=state_dtype)
    state = (state, state) if state_dtype and kind is nn.LSTM else state
    with torch.autocast("cpu"):
        expected, actual = theirs(input, state), accelerate(copy.deepcopy(theirs))(input, state)
    assert kernel_dtypes
    torch.testing.assert_close(actual[0].data, expected[0].data, atol=0.03, rtol=0)
    torch.testing.assert_close(actual[1], expected[1], atol=0.03, rtol=0)
