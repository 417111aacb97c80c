"""The CPU kernels against the float64 reference, on every instruction set and thread count."""

from itertools import product

import pytest
import torch
from kernel_checks import (
    FROZEN_TOLERANCE,
    KINDS,
    TOLERANCE,
    assert_bfloat16_is_near,
    assert_near,
    exact_results,
    frozen_results,
    random_call,
    values_and_gradients,
    with_leaves,
)

from cwt_ext import CWTLSTM, _cpu
from cwt_ext.backends import reference, stock
from cwt_ext.backends.native import autograd, cpu
from cwt_ext.backends.types import Call, GradOutputs, LayerConfig, NeedsInputGrad


@pytest.fixture(autouse=True)
def poisoned_buffers_and_restored_settings(monkeypatch):
    threads, instruction_set, empty = torch.get_num_threads(), cpu.instruction_set(), cpu._empty
    monkeypatch.setattr(
        cpu, "_empty", lambda *sizes, **dtype: empty(*sizes, **dtype).fill_(torch.nan)
    )
    torch.use_deterministic_algorithms(True)  # makes torch.empty fill with NaN
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)
    _cpu.limit_instruction_set(instruction_set)


def cases(seeds):
    """The first few seeds of the quick kinds run always."""
    return [
        pytest.param(kind, seed, marks=[pytest.mark.slow] * (seed > 4 or "long" in kind))
        for kind, seed in product(KINDS, range(seeds))
    ]


@pytest.mark.parametrize(
    ("kind", "seed"),
    [*cases(24), ("many units", 0), pytest.param("many units", 9, marks=pytest.mark.slow)],
)
def test_matches_the_reference(kind, seed):
    call = random_call(kind, seed)
    torch.set_num_threads(1)
    expected = values_and_gradients(reference.run, call, torch.float64)
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        for instruction_set in _cpu.instruction_sets():
            _cpu.limit_instruction_set(instruction_set)
            for dtype, tolerance in TOLERANCE.items():
                assert_near(values_and_gradients(autograd.run, call, dtype), expected, tolerance)


@pytest.mark.parametrize(("kind", "seed"), cases(8))
def test_inference_equals_training_and_backward_repeats_exactly(kind, seed):
    torch.set_num_threads(3)
    call = random_call(kind, seed)
    result, reserve = cpu.forward(call, True)
    torch.testing.assert_close(cpu.forward(call, False)[0], result, rtol=1e-6, atol=1e-6)

    saved = reserve.clone()
    assert saved.isfinite().all()
    grad_outputs = GradOutputs(
        *(None if part is None else torch.randn_like(part) for part in result)
    )

    def backward(*needs):
        return cpu.backward(call, reserve, grad_outputs, NeedsInputGrad(*needs))

    first = backward(True, True, True)
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(backward(True, True, True), first, **exactly)
    torch.testing.assert_close(backward(True, False, False).input, first.input, **exactly)
    torch.testing.assert_close(backward(False, True, False).h0, first.h0, **exactly)
    torch.testing.assert_close(backward(False, False, True).weights, first.weights, **exactly)
    torch.testing.assert_close(reserve, saved, **exactly)


@pytest.mark.parametrize(("kind", "seed"), cases(12))
def test_frozen_weights_match_the_reference(kind, seed):
    call = random_call(kind, seed)
    torch.set_num_threads(1)
    # One set of packings serves all these calls, which need several.
    calls = [call, call._replace(h0=None, c0=None, clock=call.clock + 1)]
    expected = [*map(exact_results, calls)]
    for dtype, tolerance in FROZEN_TOLERANCE.items():
        packed = cpu.packed_weights(dtype)
        for threads, instruction_set in product((1, 2, 5), _cpu.instruction_sets()):
            torch.set_num_threads(threads)
            _cpu.limit_instruction_set(instruction_set)
            for each, exact in zip(calls, expected, strict=True):
                assert_near(frozen_results(each, dtype, packed), exact, tolerance)


@pytest.mark.parametrize("weights_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "seed"), cases(6))
def test_bfloat16_matches_the_reference(kind, seed, weights_dtype):
    torch.set_num_threads(1 + seed % 3)
    sets = _cpu.instruction_sets()
    _cpu.limit_instruction_set(sets[seed % len(sets)])
    assert_bfloat16_is_near(random_call(kind, seed), weights_dtype)


@pytest.mark.parametrize(("kind", "seed"), [("wide with many rows", seed) for seed in range(10)])
@pytest.mark.slow
def test_bfloat16_on_many_rows_matches_the_reference_and_repeats(kind, seed):
    call, sets = random_call(kind, seed), _cpu.instruction_sets()
    torch.set_num_threads((1, 2, 5)[seed % 3])
    _cpu.limit_instruction_set(sets[seed // 3 % len(sets)])
    assert_bfloat16_is_near(call, torch.bfloat16 if seed % 2 else torch.float32)
    call = call._replace(input=call.input.bfloat16())
    torch.testing.assert_close(cpu.forward(call, True), cpu.forward(call, True), rtol=0, atol=0)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
def test_bfloat16_results_are_rounded_as_torch_rounds(instruction_set):
    _cpu.limit_instruction_set(instruction_set)
    ties = 1 + torch.arange(64) / 256
    values = torch.cat([torch.rand(900) * 9, ties, torch.tensor([torch.inf, torch.nan, 3.4e38])])
    config = LayerConfig("relu", (1,), (len(values),), True, False, 1)
    weights = [values[:, None], torch.zeros(len(values), len(values))]
    call = Call(config, torch.ones(1, 1, 1).bfloat16(), None, None, None, weights, 0)
    output = autograd.run(call).output.flatten()
    torch.testing.assert_close(output, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integer_sums_do_not_overflow(instruction_set, dtype, sign):
    _cpu.limit_instruction_set(instruction_set)
    config = LayerConfig("tanh", (1,), (8,), True, False, 1)
    weights = [torch.full((8, 20_000), sign / 20_000), torch.zeros(8, 8)]
    call = Call(
        config, torch.tensor([[[1.0], [-1.0]]]).expand(1, 2, 20_000), None, None, None, weights, 0
    )
    assert_near(frozen_results(call, dtype), exact_results(call), 1e-2)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("layers", [2, 3, 4])
def test_a_stack_in_one_call_equals_its_layers(layers, bidirectional):
    def results(backend):
        torch.manual_seed(0)
        layer = CWTLSTM(5, 11, layers, bidirectional=bidirectional, backend=backend).double()
        x = torch.randn(9, 3, 5).double().requires_grad_()
        state = torch.randn(2, layers * (1 + bidirectional), 3, 11).double().requires_grad_()
        output, final = layer(x, state.unbind(), clock=3)
        loss = sum(part.sin().sum() for part in (output, *final))
        with torch.no_grad():
            inferred = layer(x, state.unbind(), clock=3)[0]
        return output, inferred, *torch.autograd.grad(loss, [x, state, *layer.parameters()])

    assert_near(results("native"), results("reference"), 1e-11)


@pytest.mark.parametrize("seed", [4, 9, 14, 19, 24, 29])
def test_the_gru_has_torchs_numbers(seed):
    call = random_call("small", seed)
    assert call.config.cell == "gru"
    expected = values_and_gradients(stock.run, call, torch.float64)  # which is torch.gru
    for run in (reference.run, autograd.run):
        assert_near(values_and_gradients(run, call, torch.float64), expected, 1e-11)


def test_backward_may_use_other_threads_and_vectors_than_forward():
    call = random_call("wide", 2)
    expected = values_and_gradients(reference.run, call, torch.float64)

    def run_then_switch(call):
        torch.set_num_threads(4)
        result = autograd.run(call)
        torch.set_num_threads(1)
        _cpu.limit_instruction_set("baseline")
        return result

    assert_near(values_and_gradients(run_then_switch, call, torch.float32), expected, 2e-5)


@pytest.mark.parametrize("input_gradient", [False, True])
@pytest.mark.parametrize(("threads", "batch", "units"), [(2, 1, 50), (5, 2, 50), (5, 1, 190)])
@pytest.mark.slow
def test_both_directions_with_threads_to_spare(threads, batch, units, input_gradient):
    def results(backend, dtype):
        torch.manual_seed(0)
        groups = {"periods": (1, 2), "group_sizes": (units, 20)}
        layer = CWTLSTM(9, units + 20, bidirectional=True, backend=backend, **groups).to(dtype)
        x = torch.randn(150, batch, 9).to(dtype).requires_grad_(input_gradient)
        output, state = layer(x)
        leaves = [leaf for leaf in (x, *layer.parameters()) if leaf.requires_grad]
        grad_outputs = torch.randn(output.shape).to(dtype)
        return output, *state, *torch.autograd.grad(output, leaves, grad_outputs)

    torch.set_num_threads(1)
    expected = results("reference", torch.float64)
    torch.set_num_threads(threads)
    assert_near(results("native", torch.float32), expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("seed", range(8))
def test_gradcheck(seed):
    call, leaves = with_leaves(random_call("small", seed), torch.float64)

    def run(*_):  # gradcheck perturbs the leaves in place
        return tuple(result for result in autograd.run(call) if result is not None)

    assert torch.autograd.gradcheck(run, leaves, fast_mode=True)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_tanh_is_accurate_from_tiny_to_huge(instruction_set, dtype, tolerance):
    _cpu.limit_instruction_set(instruction_set)
    x = torch.cat([torch.logspace(-30, 30, 4001), torch.linspace(0, 12, 4001)]).to(dtype)
    x = torch.cat([x, -x, torch.tensor([torch.inf, -torch.inf, torch.nan], dtype=dtype)])
    weights = [torch.ones(1, 1, dtype=dtype), torch.zeros(1, 1, dtype=dtype)]
    config = LayerConfig("tanh", (1,), (1,), True, False, 1)
    output = autograd.run(Call(config, x.view(1, -1, 1), None, None, None, weights, 0)).output
    torch.testing.assert_close(output.flatten(), x.tanh(), rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
def test_sigmoid_is_accurate_in_its_tail_and_saturates_exactly(instruction_set):
    _cpu.limit_instruction_set(instruction_set)
    x = torch.cat([torch.linspace(-10, 20, 9001), torch.tensor([-1e30, 1e30])])
    # From a c of 1, with a candidate of 0, the next c is the forget gate.
    weights = [torch.tensor([[0.0], [1], [0], [0]]), torch.zeros(4, 1)]
    config, ones = LayerConfig("lstm", (1,), (1,), True, False, 1), torch.ones(1, len(x), 1)
    gate = autograd.run(Call(config, x.view(1, -1, 1), None, ones, ones, weights, 0)).c_n.flatten()
    torch.testing.assert_close(gate, x.double().sigmoid().float(), rtol=1e-6, atol=0)
    assert gate[-2:].tolist() == [0, 1]


@pytest.mark.parametrize("instruction_set", _cpu.instruction_sets())
def test_the_tanh_of_narrow_precisions_is_near_and_saturates_exactly(instruction_set):
    _cpu.limit_instruction_set(instruction_set)
    x = torch.cat([torch.logspace(-30, 1, 4001), torch.tensor([5, 1e30, torch.inf, torch.nan])])
    x = torch.stack([x, -x])
    config, weights = LayerConfig("tanh", (1,), (1,), True, False, 1), [torch.ones(1, 1)] * 2
    call = Call(config, x.view(1, -1, 1), None, None, None, weights, 0)
    output = frozen_results(call, torch.bfloat16)[0].view_as(x)
    torch.testing.assert_close(output, x.tanh(), rtol=2e-4, atol=0, equal_nan=True)
    assert output[:, -4:-1].tolist() == [[1] * 3, [-1] * 3]
