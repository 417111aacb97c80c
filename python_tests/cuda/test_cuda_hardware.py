"""What only a real GPU can show. All of it is skipped without one."""

import math
from dataclasses import replace

import pytest
import torch
from kernel_cases import AWKWARD, BFLOAT, CROWDED, EVERYTHING, HALF, MMA, TF32, Case, check
from torch.utils.checkpoint import checkpoint

from cwt_ext import CWTLSTM
from cwt_ext.backends import autotune
from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import GradOutputs

LARGE = {
    **CROWDED,
    "long": Case((1, 2, 1), (22, 21, 21), steps=1000, batch=8),
    "wide": Case((1, 2, 4, 8), (128,) * 4, steps=24, batch=64, inputs=128),
    "wide_held": Case((1, 2, 4, 8), (192,) * 4, hold=True, steps=24, batch=16, inputs=64),
    "wide_stepwise": Case((1,), (768,), steps=6, batch=64, inputs=64),
    "many_clusters": Case((1,), (200,), steps=5, batch=515, inputs=16),
    "many_full_blocks": Case((1,), (128,), steps=5, batch=1031, inputs=16),
    "many_large_clusters": Case((1,), (500,), steps=5, batch=115, inputs=16),
    "long_gru": Case((1,), (200,), "gru", steps=300, batch=20, inputs=16),
    "long_cluster": Case((1,), (512,), steps=100, batch=9, inputs=16),
    "taller_than_a_grid": Case((1, 2), (2, 1), steps=2, batch=70_000),
}
QUEUED = {
    "own_products": AWKWARD["nested_periods"],
    "cublas": LARGE["wide"],
    "packed": AWKWARD["held_packed"],
    "stepwise": AWKWARD["stepwise"],
    "cluster": MMA["widest_tf32_cluster"],
}


def train(call):
    result, reserve = cuda.kernels().forward(call, True)
    gradients = cuda.kernels().backward(call, reserve, GradOutputs(*result), EVERYTHING)
    return [*result, *gradients[:3], *gradients.weights]


@pytest.mark.parametrize(
    "precision",
    [{}, {"dtype": torch.float64}, HALF, *({"mma": True, **each} for each in (HALF, BFLOAT, TF32))],
    ids=["float32", "float64", "float16", "mma-float16", "mma-bfloat16", "mma-tf32"],
)
@pytest.mark.parametrize("name", LARGE)
def test_large_calls(name, precision, gpu):
    check(replace(LARGE[name], **precision), gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("units", [50, 192, 256, 600, 1100])
def test_no_path_fails_its_self_check(units, dtype, gpu, undecided):
    layer = CWTLSTM(20, units, device=gpu, dtype=dtype)
    layer(torch.randn(12, 9, 20, device=gpu, dtype=dtype))
    (decision,) = autotune.decisions().values()
    assert not autotune.faults() and "plain" in decision.passed
    assert max(decision.seconds.values()) < math.inf


def test_auto_first_meets_a_shape_on_autograds_own_thread(gpu, undecided):
    layer, x = CWTLSTM(3, 7, device=gpu), torch.randn(6, 2, 3, device=gpu, requires_grad=True)
    state = torch.cuda.get_rng_state()
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=True).sum().backward()
    assert {shape.training for shape in autotune.decisions()} == {False, True}
    assert torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("name", QUEUED)
def test_work_is_queued_on_the_current_stream_without_waiting(name, gpu):
    call = QUEUED[name].call(gpu)
    late = call._replace(input=torch.empty_like(call.input))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        late.input.copy_(call.input)
        expected = [tensor.cpu() for tensor in train(late)]  # also loads kernels, which may wait
        late.input.zero_()
        torch.cuda._sleep(10**9)  # clock cycles: far longer than queueing takes
        late.input.copy_(call.input)
        found = train(late)
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected)


@pytest.mark.parametrize("name", QUEUED)
def test_a_captured_graph_replays_on_new_values(name, gpu):
    call = QUEUED[name].call(gpu)
    train(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = train(call)
    for _ in range(2):
        call.input.normal_()
        call.weights[1].mul_(0.9)
        graph.replay()
        # cuBLAS may choose another algorithm during a capture.
        torch.testing.assert_close(captured, train(call), rtol=1e-2, atol=5e-2)


@pytest.mark.parametrize("backend", ["native", "auto"])
def test_autograds_own_thread_launches_on_the_captured_stream(backend, gpu):
    layer = CWTLSTM(3, 7, 2, device=gpu, backend=backend)
    x = torch.randn(6, 2, 3, device=gpu)

    def step():
        output = layer(x)[0]
        return [output.detach(), *torch.autograd.grad(output.square().sum(), layer.parameters())]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_choose_the_device(gpu):
    with torch.cuda.device(0):
        check(AWKWARD["shared_weights_two_rows"], "cuda:1")
        assert torch.cuda.current_device() == 0


def test_weights_on_the_cpu_are_refused(gpu):
    call = AWKWARD["default_layer"].call(gpu)
    with pytest.raises(RuntimeError, match="wrong device"):
        cuda.kernels().forward(
            call._replace(weights=[weight.cpu() for weight in call.weights]), False
        )
