"""The CUDA kernels and their glue against the reference, emulated and on any GPU."""

import copy
from dataclasses import replace

import pytest
import torch
from emulator import emulated
from kernel_cases import (
    AWKWARD,
    BFLOAT,
    EVERYTHING,
    HALF,
    MMA,
    TF32,
    Case,
    both_passes,
    check,
    on_cpu_in_double,
    on_tensor_cores,
    random_case,
)
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.utils.rnn import pack_sequence

from cwt_ext import CWTLSTM
from cwt_ext.backends import native, reference
from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import GradOutputs

SMALL = Case((1, 2), (3, 2), cublas=True)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_sizes(name, place):
    check(AWKWARD[name], place)


@pytest.mark.parametrize("name", MMA)
def test_the_loop_on_tensor_cores(name, place):
    case = MMA[name]
    if "mma" not in case.kernels.methods(case.config, case.dtype, place):
        assert place.type == "cuda"
        pytest.skip("this GPU cannot hold the band")
    check(case, place)


def test_an_emulated_gpu_without_large_clusters():
    with emulated(cluster=8):
        for units, method in ((256, "mma"), (257, "stepwise")):
            case = on_tensor_cores(units, TF32, steps=2)
            assert case.kernels.methods(case.config, case.dtype, None) == [method]
            check(case)


def test_emulated_narrow_blocks_share_an_odd_number_of_tiles():
    with emulated(shared_bytes=99 * 1024):
        check(on_tensor_cores(257, HALF, cell="gru", lengths=(4, 3, 1), directions=2))


@pytest.mark.parametrize("seed", range(150))
def test_random_calls(seed, place):
    check(random_case(seed), place)


def test_a_stack_trains_through_the_module(place, monkeypatch):
    monkeypatch.setattr(native, "kernels_for", lambda device: cuda.kernels())
    ours = CWTLSTM(3, 7, 2, bidirectional=True, dtype=torch.float64, backend="native").to(place)
    theirs = copy.deepcopy(ours)
    theirs.backend = "reference"
    rows = pack_sequence([torch.randn(length, 3).double() for length in (5, 4, 1)]).to(place)
    for layer in (ours, theirs):
        output, (h, c) = layer(rows)
        (output.data.square().sum() + h.sum() + c.sin().sum()).backward()
    for mine, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, expected.grad, rtol=1e-10, atol=1e-12)


def everything(case, call):
    torch.manual_seed(1)
    result, _, gradients = both_passes(case, call)
    return [t for t in (*result, *gradients[:3], *gradients.weights) if t is not None]


REPEATED = {
    "split_products": Case((1, 2), (5, 4), batch=40),
    **{name: AWKWARD[name] for name in ("coprime_periods", "held_packed", "skipped_columns")},
    "cluster": MMA["cluster_of_three"],
}


@pytest.mark.parametrize("name", REPEATED)
def test_results_repeat_bit_for_bit(name, place):
    """Each emulated launch takes its blocks and threads in another order."""
    call = REPEATED[name].call(place)
    first, second = (everything(REPEATED[name], call) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    "case",
    [
        Case((1,), (75,), steps=2, batch=4),
        on_tensor_cores(20, HALF, batch=4),
        on_tensor_cores(20, TF32, batch=4),
    ],
)
def test_a_nan_stays_in_its_row(case, place):
    call = case.call(place)
    call.input[0, 1] = torch.nan
    result, reserve = case.kernels.forward(call, True)
    ones = GradOutputs(*map(torch.ones_like, result))
    for tensor in (*result, *case.kernels.backward(call, reserve, ones, EVERYTHING)[:3]):
        assert tensor.isnan().any(-1).any(0).tolist() == [False, True, False, False]


def test_the_gpus_own_nan_survives_rounding_to_tf32(place):
    case = on_tensor_cores(2, TF32)
    call = case.call(place)
    call.h0[0, 0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert case.kernels.forward(call, False)[0].output[0, 0].isnan().all()


def test_weights_that_are_not_wired_are_never_read(place):
    call = SMALL.call(place)
    call.weights[1].view(4, 5, 5)[:, 3:, :3] = torch.nan
    result, _, gradients = both_passes(SMALL, call)
    assert all(t.isfinite().all() for t in (*result, *gradients[:3], *gradients.weights))


@pytest.mark.parametrize("mma", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_the_cell_state_in_float32(dtype, mma, place):
    # With every gate open, c gains 1 a step. From 2048 on, half precision would round that away.
    call = Case((1,), (1,), steps=32, batch=1, dtype=dtype).call(place)
    in_windows = cuda.kernels(mma)._replace(min_scratch_bytes=0)
    for weight, value in zip(call.weights, (0, 0, 50, 50), strict=True):
        weight.fill_(value)
    call.c0.fill_(2048)
    assert in_windows.forward(call, False)[0].c_n.item() == 2080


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
    ("architecture", "kilobytes", "cell", "precision", "method", "widest"),
    [
        (90, 227, "lstm", {}, "plain", 152),
        (90, 227, "lstm", {"dtype": torch.float64}, "plain", 96),
        (90, 227, "tanh", HALF, "plain", 256),
        (80, 163, "lstm", {}, "plain", 128),
        (80, 99, "lstm", {}, "plain", 128),
        (75, 64, "lstm", HALF, "plain", 120),
        (90, 227, "lstm", HALF, "mma", 512),
        (90, 227, "lstm", BFLOAT, "mma", 512),
        (90, 227, "lstm", TF32, "mma", 512),
        (90, 227, "gru", TF32, "mma", 512),
        (90, 99, "lstm", HALF, "mma", 512),
        (80, 163, "lstm", HALF, "mma", 128),
        (80, 163, "lstm", TF32, "mma", 128),
        (80, 99, "lstm", HALF, "mma", 128),
        (80, 99, "lstm", TF32, "mma", 96),
    ],
)
def test_which_bands_fit_on_an_emulated_chip(
    architecture, kilobytes, cell, precision, method, widest
):
    def fits(units):
        case = Case((1,), (units,), cell, mma=True, **precision)
        return case.kernels.methods(case.config, case.dtype, None) == [method]

    with emulated(shared_bytes=kilobytes * 1024, architecture=architecture):
        assert [*filter(fits, range(1, 520))] == list(range(1, widest + 1))


@pytest.mark.parametrize(
    ("periods", "launches"), [((1,), 8), ((1, 2, 1), 11), ((1, 2, 4, 8), 11)], ids=str
)
def test_emulated_launches_do_not_grow_with_the_length(periods, launches, emulated_gpu):
    for steps in (8, 40):
        emulated_gpu.launches = 0
        case = Case(periods, (2,) * len(periods), steps=steps, batch=1, state=False)
        both_passes(case, case.call())
        assert (emulated_gpu.launches, emulated_gpu.cublas_calls) == (launches, 0)


def test_emulated_cublas_multiplies_no_dormant_columns(emulated_gpu):
    units, inputs, steps = 8, 6, 17  # with the two biases, neither needs padding
    case = Case((1, 2, 4, 8), (units,) * 4, steps=steps, batch=1, inputs=inputs, cublas=True)
    both_passes(case, replace(case, state=False).call())
    firings, slow_firings = steps + 8 + 4 + 2, 8 + 4 + 2
    bulk = 4 * units * (firings * (inputs + 2) + slow_firings * units)
    assert emulated_gpu.cublas_work == 3 * bulk + 4 * units * steps * units


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_cudnns_switch(allowed, place):
    case = on_tensor_cores(40, {})
    call = case.call(place)
    exact = reference.run(on_cpu_in_double(call)).output
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        kernels = cuda.kernels()
    error = (kernels.forward(call, False)[0].output.cpu() - exact).abs().max()
    on_tensor_cores_here = "mma" in kernels.methods(case.config, case.dtype, place)
    assert 1e-5 < error < 2e-3 if on_tensor_cores_here else error < 5e-6
    assert on_tensor_cores_here == allowed or place.type == "cuda"


@pytest.mark.parametrize("precision", [{}, HALF])
@pytest.mark.parametrize(
    "options",
    [{}, {"hold": True, "directions": 2}, {"lengths": (900, 700, 50, 49), "directions": 2}],
)
def test_inference_takes_at_most_twice_its_output(options, precision, place, monkeypatch):
    case = Case((1, 2, 1), (8,) * 3, steps=900, batch=4, inputs=24, **options, **precision)
    call, sizes, allocate = case.call(place), [], cuda._empty_sums

    def counted(input, size):
        sizes.append(4 * size)
        return allocate(input, size)

    monkeypatch.setattr(cuda, "_empty_sums", counted)
    result, _ = case.kernels._replace(min_scratch_bytes=0).forward(call, False)
    assert 0 < sum(sizes) <= result.output.nbytes
    assert all(map(torch.equal, result, case.kernels.forward(call, True)[0]))


def test_every_emulated_launch_is_checked(emulated_gpu):
    case = replace(SMALL, cublas=False, steps=2, batch=1)
    both_passes(case, case.call())
    for failing in range(1, emulated_gpu.launches + 1):
        emulated_gpu.launches, emulated_gpu.failing_launch = 0, failing
        with pytest.raises(RuntimeError, match="CUDA could not launch a kernel"):
            both_passes(case, case.call())


@pytest.mark.parametrize("mma", [False, True])
def test_an_infinite_input_saturates_a_gru(mma, place):
    case = Case((1,), (5,), "gru", mma=mma, **TF32)
    call = case.call(place)
    call.input[1, 1, 1] = torch.inf
    expected = reference.run(on_cpu_in_double(call)).output
    found = case.kernels.forward(call, False)[0].output
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=2e-3)


def test_bad_arguments_are_refused(place):
    call = SMALL.call(place)
    result, reserve = cuda.kernels().forward(call, True)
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
            cuda.kernels().backward(bad_call, bad_reserve, bad_upstream, EVERYTHING)


@pytest.mark.slow
def test_the_reserve_has_a_symbolic_size(emulated_gpu):
    call = replace(SMALL, steps=7, batch=4, state=False).call()
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = call._replace(input=mode.from_tensor(call.input, static_shapes=False))
        size = cuda.kernels().empty_reserve(fake).numel()
    assert len(size.node.expr.free_symbols) == 2
    assert size == cuda.kernels().empty_reserve(call).numel()


def test_without_the_module_there_is_a_reason(monkeypatch):
    def missing():
        raise ModuleNotFoundError

    monkeypatch.setattr(cuda, "_module", missing)
    monkeypatch.setattr(cuda, "_missing", cuda._missing.__wrapped__)
    assert cuda.architectures() == []
    assert "built without CUDA" in cuda.unavailable(torch.device("cuda"))


def test_a_device_that_failed_is_asked_again(emulated_gpu):
    emulated_gpu.architecture = 0
    assert "could not load the kernels" in native.kernels_for(torch.device("cuda"))
    emulated_gpu.architecture = 90
    assert native.kernels_for(torch.device("cuda")) == cuda.kernels()
