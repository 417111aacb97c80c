"""How `auto` checks and chooses on a GPU. The GPU is emulated, and most times are made up."""

import json
import math
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from kernel_cases import BFLOAT, HALF, Case
from torch.utils.checkpoint import checkpoint

import cwt_ext
from cwt_ext import CWTLSTM
from cwt_ext.backends import auto_backend, autotune, fixed_choice, selection, self_check, stock
from cwt_ext.backends.native import cuda

info = import_module("cwt_ext.cli.info")  # which the command of that name hides

pytestmark = pytest.mark.usefixtures("emulated_gpu", "undecided")

SMALL = Case((1, 2), (5, 3))
CPU = torch.device("cpu")


class Stopwatch:
    def __init__(self):
        self.seconds, self.timed = {"mma": 1, "plain": 2, "padded": 3, "stock": 4}, []

    def __call__(self, path, call, training):
        self.timed.append(path)
        return self.seconds[path]


@pytest.fixture
def stopwatch(monkeypatch):
    monkeypatch.setattr(autotune, "_seconds", Stopwatch())
    return autotune._seconds


def path_of(case):
    return autotune.choose(case.call(), case.dtype)


def assert_like_reference(layer, x, tolerance=3e-3):
    twin = CWTLSTM(layer.input_size, layer.hidden_size, backend="reference")
    twin.load_state_dict(layer.state_dict())
    found, expected = (
        [y := m(x)[0], *torch.autograd.grad(y.sum(), m.parameters())] for m in (layer, twin)
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("winner", ["mma", "plain", "stock", "padded"])
def test_the_fastest_path_is_the_one_that_runs(winner, stopwatch, monkeypatch):
    stopwatch.seconds[winner] = 0.5
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3)
    layer(x)
    ran, run = [], autotune.run
    monkeypatch.setattr(autotune, "run", lambda path, call: ran.append(path) or run(path, call))
    assert_like_reference(layer, x)
    assert ran == [winner]
    assert sorted(stopwatch.timed) == sorted(stopwatch.seconds)  # each once


def test_a_near_tie_goes_to_torch(stopwatch):
    stopwatch.seconds["stock"] = 1.02
    assert path_of(SMALL) == "stock"


def test_real_timing_passes_over_slow_and_failing_paths(monkeypatch):
    def run(path, call):
        if path == "mma":
            raise torch.OutOfMemoryError
        time.sleep(0 if path == "padded" else 0.06)
        return stock.run(call)

    monkeypatch.setattr(autotune, "run", run)
    assert path_of(SMALL) == "padded"
    (decision,) = autotune.decisions().values()
    assert decision.seconds["mma"] == math.inf and not autotune.faults()


def test_a_choice_serves_similar_calls_only(stopwatch):
    for case in (SMALL, replace(SMALL, steps=8, batch=4, clock=1, state=False)):
        path_of(case)
    assert len(autotune.decisions()) == 1
    others = [
        {"steps": 9},
        {"batch": 5},
        {"inputs": 4},
        HALF,
        {"lengths": (5, 2, 1)},
        {"hold": True},
    ]
    for count, change in enumerate(others, 2):
        path_of(replace(SMALL, **change))
        assert len(autotune.decisions()) == count
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert path_of(SMALL) == "plain"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operand", "ABC")
def test_a_wrong_kernel_warns_once_and_is_never_used(operand, dtype, stopwatch, emulated_gpu):
    emulated_gpu.transposed = operand.encode()
    with pytest.warns(RuntimeWarning, match="'mma' kernels failed their check.* is off by") as seen:
        paths = [path_of(replace(SMALL, batch=batch, dtype=dtype)) for batch in (1, 2, 4)]
    assert len(seen) == 1 and paths == ["plain"] * 3 and "mma" not in stopwatch.timed
    assert_like_reference(CWTLSTM(3, 7), torch.randn(5, 2, 3))


def spoil(monkeypatch, method, change):
    original = getattr(cuda.CudaKernels, method)

    def spoiled(self, call, *arguments):
        found = original(self, call, *arguments)
        change(self, call, found, *arguments)
        return found

    monkeypatch.setattr(cuda.CudaKernels, method, spoiled)


def one_number(tensor, wrong=True):
    if wrong and tensor is not None:
        tensor.view(-1)[-1] += 0.1 * tensor.abs().max() + 0.03


def refuse(*_):
    raise RuntimeError("CUDA could not launch a kernel")


FAULTS = {
    "output": ("forward", lambda _, call, found, save: one_number(found[0].output)),
    "c_n": ("forward", lambda _, call, found, save: one_number(found[0].c_n)),
    "nan": ("forward", lambda _, call, found, save: found[0].h_n[0, 0, :1].fill_(math.nan)),
    "inference": ("forward", lambda _, call, found, save: one_number(found[0].h_n, not save)),
    "cublas": (
        "forward",
        lambda k, _, found, __: one_number(found[0].h_n, not k.min_cublas_product),
    ),
    "this batch": ("forward", lambda _, c, found, __: one_number(found[0].h_n, c.batch == 37)),
    "launch": ("backward", refuse),
    "d_input": ("backward", lambda _, call, found, *__: one_number(found.input)),
    "d_c0": ("backward", lambda _, call, found, *__: one_number(found.c0)),
    "d_weight": ("backward", lambda _, call, found, *__: one_number(found.weights[1])),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_sees_one_wrong_number(fault, stopwatch, monkeypatch):
    spoil(monkeypatch, *FAULTS[fault])
    with pytest.warns(RuntimeWarning, match="failed their check") as seen:
        assert path_of(replace(SMALL, batch=37, **BFLOAT)) == "padded"
    assert len(seen) == len(autotune.faults()) == 2
    assert auto_backend(CPU, SMALL.config).backend == "stock"


def test_a_late_fault_withdraws_earlier_choices_even_if_warnings_raise(stopwatch, emulated_gpu):
    assert path_of(SMALL) == "mma"
    emulated_gpu.transposed = b"A"
    with warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeWarning):
            path_of(replace(SMALL, inputs=5))
        assert path_of(SMALL) == "plain"


def test_lack_of_memory_is_no_fault(stopwatch, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil(patch, "forward", full)
        assert path_of(SMALL) == "padded"
    assert path_of(replace(SMALL, batch=1)) == "mma" and not autotune.faults()


SOUND = [
    Case((1,), (1,), inputs=1, batch=1, bias=False),
    Case((1, 2, 4, 8), (4,) * 4, directions=2),
    Case((1000, 1, 2**40), (3, 2, 2), hold=True),
    Case((3, 2), (9, 30), "relu", hold=True),
    Case((1,), (70,), "tanh", inputs=40),
    pytest.param(Case((1, 2, 1), (86, 85, 85)), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("dtype", self_check.TOLERANCES, ids=str)
@pytest.mark.parametrize("case", SOUND)
def test_sound_kernels_pass_with_room_to_spare(case, dtype, stopwatch, monkeypatch):
    halved = {dtype: tolerance / 2 for dtype, tolerance in self_check.TOLERANCES.items()}
    monkeypatch.setattr(self_check, "TOLERANCES", halved)
    assert path_of(replace(case, dtype=dtype)) in autotune.NATIVE
    assert not autotune.faults()


@pytest.fixture(params=["fixed_choice", "deterministic algorithms", "deterministic cuDNN"])
def repeatable(request):
    if request.param == "deterministic algorithms":
        torch.use_deterministic_algorithms(True)
        yield
        torch.use_deterministic_algorithms(False)
        return
    cudnn = partial(torch.backends.cudnn.flags, enabled=True, deterministic=True)
    with fixed_choice() if request.param == "fixed_choice" else cudnn():
        yield


@pytest.mark.slow  # asking for deterministic algorithms imports Inductor
def test_the_fixed_rule_checks_but_never_times(repeatable, stopwatch, emulated_gpu):
    assert path_of(SMALL) == "mma"
    assert path_of(Case((1,), (600,))) == "stock"
    assert path_of(Case((1, 2), (600, 1))) == "padded"
    emulated_gpu.transposed = b"B"
    with pytest.warns(RuntimeWarning):
        assert path_of(replace(SMALL, inputs=5)) == "plain"
    assert not stopwatch.timed


def test_the_fixed_rule_ignores_earlier_timings(stopwatch):
    stopwatch.seconds["stock"] = 0.1
    assert path_of(SMALL) == "stock"
    with fixed_choice():
        assert path_of(SMALL) == "mma"
    assert path_of(SMALL) == "stock"


def test_a_capture_uses_only_what_is_already_proven(stopwatch, monkeypatch, emulated_gpu):
    path_of(SMALL)
    monkeypatch.setattr(autotune, "_capturing", lambda: True)
    emulated_gpu.launches = 0
    assert path_of(SMALL) == "mma" and path_of(replace(SMALL, batch=9)) == "padded"
    assert emulated_gpu.launches == 0 and len(autotune.decisions()) == 1


def test_without_kernels_or_rows_nothing_is_tried(stopwatch, emulated_gpu):
    emulated_gpu.architecture = 0
    assert selection.resolve("auto", SMALL.call()) == "stock"
    emulated_gpu.architecture = 90
    assert selection.resolve("auto", replace(SMALL, batch=0).call()) == "stock"
    assert not stopwatch.timed and selection.resolve("auto", SMALL.call()) == "native"


def test_choosing_leaves_no_trace():
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3, requires_grad=True)
    hooked = []
    for tensor in (x, *layer.parameters()):
        tensor.register_hook(hooked.append)
    before, state = [t.clone() for t in (x, *layer.parameters())], torch.get_rng_state()
    layer(x)
    assert autotune.decisions() and not hooked and torch.equal(state, torch.get_rng_state())
    for tensor, value in zip((x, *layer.parameters()), before, strict=True):
        assert tensor.grad is None and torch.equal(tensor, value)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_call_may_come_without_gradients(mode):
    layer = CWTLSTM(3, 7)
    with mode():
        layer(torch.randn(5, 2, 3))
    ((shape, decision),) = autotune.decisions().items()
    assert not shape.training and decision.passed == autotune.NATIVE
    assert max(decision.seconds.values()) < math.inf


@pytest.mark.slow  # checkpointing imports Dynamo
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_come_inside_a_checkpoint(reentrant):
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3, requires_grad=True)
    checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(layer(x)[0].sum(), x)[0])


def test_threads_that_meet_a_shape_together_decide_once(stopwatch):
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(path_of, [SMALL] * 4)} == {"mma"}
    assert len(stopwatch.timed) == 4


@pytest.mark.parametrize(
    ("name", "winner", "ours"),
    [
        ("LSTM", "mma", True),
        ("LSTM", "stock", False),
        ("RNN", "plain", True),
        ("GRU", "mma", True),
        ("GRU", "stock", False),
    ],
)
def test_torchs_layers_follow_the_choice(name, winner, ours, stopwatch, emulated_gpu):
    stopwatch.seconds[winner] = 0.5
    layer, theirs = getattr(cwt_ext, name)(3, 7, 2), getattr(torch.nn, name)(3, 7, 2)
    theirs.load_state_dict(layer.state_dict())
    x = torch.randn(5, 2, 3)
    layer(x)
    emulated_gpu.launches = 0
    found, expected = layer(x)[0], theirs(x)[0]
    assert bool(emulated_gpu.launches) == ours
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 if ours else 0)


def test_a_choice_can_be_asked_for_before_the_cast(stopwatch):
    assert selection.resolve("auto", SMALL.call(), torch.float16) == "native"
    path_of(replace(SMALL, **HALF))
    assert [shape.dtype for shape in autotune.decisions()] == [torch.float16]


@pytest.mark.slow
@pytest.mark.parametrize("winner", ["mma", "padded"])
def test_compiled_code_follows_the_choice_and_runs_forward_once(winner, stopwatch, monkeypatch):
    stopwatch.seconds[winner] = 0.5
    ran, run = [], autotune.run
    monkeypatch.setattr(autotune, "run", lambda path, call: ran.append(path) or run(path, call))
    layer = CWTLSTM(3, 7)
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_like_reference(layer, torch.randn(5, 2, 3))
    assert ran == [winner]


@pytest.mark.slow
def test_the_forecaster_follows_the_fixed_rule(stopwatch):
    import pandas as pd  # which a GPU machine need not have to collect this file

    from cwt_ext.forecast import Forecaster

    readings = pd.DataFrame({"y": torch.randn(300).cumsum(0).numpy()})
    Forecaster(window=8, hidden=6, members=1, epochs=1, device="cpu").fit(readings, "y")
    assert autotune.decisions() and all(shape.fixed for shape in autotune.decisions())
    assert not stopwatch.timed


def test_info_shows_what_was_checked_and_chosen(stopwatch, emulated_gpu, monkeypatch):
    monkeypatch.setattr(info, "_SAMPLES", [(5, 2, 3, 7)])
    emulated_gpu.transposed = b"C"
    facts = json.loads(json.dumps(info._gpu_facts(CPU), allow_nan=False))
    assert "is off by" in facts["failed_checks"][0]
    first = facts["choices"][0]
    assert (first["chosen"], first["checked"]) == ("plain", ["plain"])
    assert info._describe(first) == (
        "float32 (5, 2, 3, 7): plain; checked plain; "
        "ms stock 4000.00, padded 3000.00, plain 2000.00"
    )
