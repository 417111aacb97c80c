"""The CUDA kernels and their glue against the reference, emulated and on any GPU."""

import copy
from dataclasses import replace

import pytest
import torch
from emulator import emulated
from kernel_cases import AWKWARD, EVERYTHING, Case, both_passes, check, random_case
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils.rnn import pack_sequence

from cwt_ext import CWTLSTM
from cwt_ext.backends import native
from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import GradOutputs

SMALL = Case((1, 2), (3, 2), cublas=True)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_sizes(name, place):
    check(AWKWARD[name], place)


@pytest.mark.parametrize("seed", range(80))
def test_random_calls(seed, place):
    check(random_case(seed), place)


def test_a_stack_trains_through_the_module(place, monkeypatch):
    monkeypatch.setattr(native, "kernels_for", lambda device: cuda)
    ours = CWTLSTM(3, 7, 2, bidirectional=True, dtype=torch.float64, backend="native").to(place)
    theirs = copy.deepcopy(ours)
    theirs.backend = "reference"
    rows = pack_sequence([torch.randn(length, 3).double() for length in (5, 4, 1)]).to(place)
    for layer in (ours, theirs):
        output, (h, c) = layer(rows)
        (output.data.square().sum() + h.sum() + c.sin().sum()).backward()
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, expected.grad, rtol=1e-10, atol=1e-12)


def test_gradients_repeat_bit_for_bit(place):
    case = replace(AWKWARD["split_products"], periods=(1, 2), sizes=(5, 4), batch=40, inputs=2)
    call = case.call(place)
    result, grad_outputs, first = both_passes(case, call)
    again, reserve = cuda.forward(call, True)
    second = cuda.backward(call, reserve, grad_outputs, EVERYTHING)
    assert all(map(torch.equal, result, again))
    assert all(map(torch.equal, (*first[:3], *first.weights), (*second[:3], *second.weights)))


def test_a_nan_stays_in_its_row(place):
    case = replace(AWKWARD["eight_slots_two_rows"], lengths=None, steps=2, batch=4)
    call = case.call(place)
    call.input[0, 1] = torch.nan
    result, reserve = cuda.forward(call, True)
    grad_outputs = GradOutputs(*map(torch.ones_like, result))
    gradients = cuda.backward(call, reserve, grad_outputs, EVERYTHING)
    for tensor in (*result, *gradients[:3]):
        assert tensor.isnan().any(-1).any(0).tolist() == [False, True, False, False]


def test_weights_that_are_not_wired_are_never_read(place):
    call = SMALL.call(place)
    call.weights[1].view(4, 5, 5)[:, 3:, :3] = torch.nan
    result, _, gradients = both_passes(SMALL, call)
    assert all(t.isfinite().all() for t in (*result, *gradients[:3], *gradients.weights))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_cell_state_in_float32(dtype, place):
    # With every gate open, c gains 1 a step. From 2048 on, half precision would round that away.
    call = Case((1,), (1,), steps=32, batch=1, dtype=dtype, cublas=True).call(place)
    for weight, value in zip(call.weights, (0, 0, 50, 50), strict=True):
        weight.fill_(value)
    call.c0.fill_(2048)
    assert cuda.forward(call, False)[0].c_n.item() == 2080


def test_autocast_does_not_reach_the_products(place):
    call = SMALL.call(place)
    expected = both_passes(SMALL, call)[0]
    with torch.autocast(place.type, torch.bfloat16):
        assert all(map(torch.equal, both_passes(SMALL, call)[0], expected))


@pytest.mark.parametrize("kilobytes", [64, 99])
def test_emulated_gpus_with_less_shared_memory(kilobytes):
    with emulated(shared_bytes=kilobytes * 1024):
        check(AWKWARD["shared_weights_two_rows"])
        check(replace(AWKWARD["widest_loop"], dtype=torch.float64))


@pytest.mark.parametrize(
    ("kilobytes", "cell", "dtype", "widest"),
    [
        (227, "lstm", torch.float32, 144),
        (227, "lstm", torch.float16, 144),
        (227, "lstm", torch.float64, 96),
        (227, "tanh", torch.float32, 256),
        (99, "lstm", torch.float32, 128),
        (64, "lstm", torch.float32, 120),
    ],
)
def test_which_bands_fit_on_an_emulated_chip(kilobytes, cell, dtype, widest):
    with emulated(shared_bytes=kilobytes * 1024):
        designs = {units: Case((1, 2), (units, 999), cell).config for units in range(1, 260)}
        fitting = [units for units in designs if cuda.fits_on_chip(designs[units], dtype, None)]
        assert fitting == list(range(1, widest + 1))
        assert not cuda.fits_on_chip(designs[1]._replace(hold=True), dtype, None)


def test_emulated_launches_do_not_grow_with_the_length(emulated_gpu):
    for steps in (8, 40):
        emulated_gpu.launches = 0
        case = Case((1, 2, 4, 8), (2,) * 4, steps=steps, batch=1, state=False)
        both_passes(case, case.call())
        assert emulated_gpu.launches == 18


def test_every_emulated_launch_is_checked(emulated_gpu):
    case = replace(SMALL, cublas=False, steps=2, batch=1)
    both_passes(case, case.call())
    for failing in range(1, emulated_gpu.launches + 1):
        emulated_gpu.launches, emulated_gpu.failing_launch = 0, failing
        with pytest.raises(RuntimeError, match="CUDA could not launch a kernel"):
            both_passes(case, case.call())


def test_bad_arguments_are_refused(place):
    call = SMALL.call(place)
    result, reserve = cuda.forward(call, True)
    grad_outputs = GradOutputs(*result)
    for message, bad_call, bad_reserve, bad_upstream in [
        ("weight_ih", call._replace(weights=call.weights[::-1]), reserve, grad_outputs),
        ("h0 has the wrong dtype", call._replace(h0=call.h0.double()), reserve, grad_outputs),
        ("clock", call._replace(clock=-1), reserve, grad_outputs),
        ("the reserve must have size", call, reserve[:100], grad_outputs),
        ("the reserve has the wrong dtype", call, reserve.double(), grad_outputs),
        ("aligned", call, torch.cat([reserve, reserve])[1:], grad_outputs),
        ("of output", call, reserve, grad_outputs._replace(output=result.output[1:])),
        ("of c_n", call, reserve, grad_outputs._replace(c_n=result.c_n[:, 1:])),
    ]:
        with pytest.raises(RuntimeError, match=message):
            cuda.backward(bad_call, bad_reserve, bad_upstream, EVERYTHING)


def test_the_reserve_has_a_symbolic_size():
    call = replace(SMALL, steps=7, batch=4, state=False).call()
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = call._replace(input=mode.from_tensor(call.input, static_shapes=False))
        size = cuda.empty_reserve(fake).numel()
    assert len(size.node.expr.free_symbols) == 2
    assert size == cuda.empty_reserve(call).numel()


def test_without_the_module_there_is_a_reason(monkeypatch):
    def missing():
        raise ModuleNotFoundError

    monkeypatch.setattr(cuda, "_module", missing)
    assert cuda.architectures() == []
    assert "built without CUDA" in cuda.unavailable(torch.device("cuda"))
