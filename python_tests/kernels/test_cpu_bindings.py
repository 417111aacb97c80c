"""The compiled module on its own: what it refuses, and how it treats memory and threads."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cwt_ext import CWTLSTM, _cpu

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
CONFIG = _cpu.LayerConfig("lstm", (1, 2), (3, 2), False)


def forward_arguments():
    return {
        "config": CONFIG,
        "input": torch.randn(4, 2, 3),
        "batch_sizes": None,
        "h0": torch.randn(1, 2, 5),
        "c0": torch.randn(1, 2, 5),
        "weights": [torch.randn(20, 3), torch.randn(20, 5), torch.randn(20), torch.randn(20)],
        "directions": 1,
        "clock": 0,
        "layers": 1,
        "lowered": False,
        "output": torch.empty(4, 2, 5),
        "h_n": torch.empty(1, 2, 5),
        "c_n": torch.empty(1, 2, 5),
        "reserve": torch.zeros(8 * 6 * 3 + 5 * 6 * 2),
        "frozen": None,
        "threads": 2,
    }


def backward_arguments():
    arguments = forward_arguments()
    likes = ("output", "h0", "c0", "input", "h0", "c0")
    names = ("d_output", "d_h_n", "d_c_n", "d_input", "d_h0", "d_c0")
    arguments |= {name: arguments[like].clone() for name, like in zip(names, likes, strict=True)}
    for name in ("output", "h_n", "c_n", "frozen", "threads"):
        del arguments[name]
    return arguments | {"d_weights": [w.clone() for w in arguments["weights"]], "threads": 2}


def stack_arguments():
    one = forward_arguments()
    second = [torch.randn(20, 5), torch.randn(20, 5), torch.randn(20), torch.randn(20)]
    states = {name: torch.randn(2, 2, 5) for name in ("h0", "c0", "h_n", "c_n")}
    frozen = {"reserve": None, "frozen": _cpu.PackedWeights("int8")}
    return one | states | frozen | {"weights": one["weights"] + second, "layers": 2}


def infer_arguments():
    stack = stack_arguments()
    names = "config", "weights", "directions", "layers", "frozen", "input", "h0", "c0", "clock"
    return {name: stack[name] for name in names} | {"batch_first": False, "threads": 2}


def call(function, arguments):
    function(*arguments.values())


def packed(*sizes):
    return {
        "input": torch.randn(8, 3),
        "output": torch.empty(8, 5),
        "batch_sizes": torch.tensor(sizes),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.randn(4, 2, 7)}, "weight_ih must have size 7"),
        ({"input": torch.randn(0, 2, 3)}, "at least one step"),
        ({"input": torch.randn(4, 2, 3).double()}, "wrong dtype"),
        ({"input": torch.randn(4, 2, 3).double(), "lowered": True}, "wrong dtype"),
        ({"output": torch.empty(4, 2, 5).bfloat16()}, "wrong dtype"),
        ({"input": torch.ones(4, 2, 3, dtype=torch.int8)}, "unsupported dtype"),
        ({"input": torch.randn(4, 2, 3, 1)}, "4 dimensions"),
        ({"input": torch._efficientzerotensor(4, 2, 3)}, "no storage"),
        ({"h0": torch.randn(1, 3, 5)}, "h0 must have size 2"),
        ({"c0": None}, "c0 goes with h0"),
        ({"weights": [torch.randn(20, 3)]}, "two weight matrices"),
        ({"weights": [torch.randn(3, 20).T, torch.randn(20, 5)]}, "weight_ih must be contiguous"),
        ({"directions": 3}, "1 or 2 directions"),
        ({"clock": -1}, "clock must be"),
        ({"output": torch.empty(1, 1, 1).expand(4, 2, 5)}, "output must be contiguous"),
        ({"c_n": None}, "c_n is missing"),
        ({"reserve": torch.empty(7)}, "reserve must have size 204"),
        (packed(2, 2, 1, 3), "never increase"),
        (packed(2, 2, 2, 0), "positive"),
        (packed(2, 2, 2), "sum to 6"),
    ],
)
def test_forward_names_what_is_wrong(change, message):
    with pytest.raises(RuntimeError, match=message):
        call(_cpu.forward, forward_arguments() | change)


@pytest.mark.parametrize(
    ("cell", "periods", "sizes", "message"),
    [
        ("sru", (1,), (1,), "unknown cell"),
        ("gru", (1, 2), (1, 1), "only periods of 1"),
        ("lstm", (), (), "not empty"),
        ("lstm", (1, 2), (1,), "equally long"),
        ("lstm", (0,), (1,), "period must be"),
        ("lstm", (1,), (0,), "at least one unit"),
        ("lstm", (1, 2), (2**62, 2**62), "at most"),
    ],
)
def test_a_config_names_what_is_wrong(cell, periods, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        _cpu.LayerConfig(cell, periods, sizes, False)


def spoiled(value, choose):
    if isinstance(value, list):
        return [spoiled(item, choose) if choose.random() < 0.4 else item for item in value]
    others = [None, -1, 0, 2, 2**62, 2**70, "text", torch.empty(0), torch.tensor([2, 1])]
    if isinstance(value, torch.Tensor):
        others += [
            value[1:],
            value[..., 1:],
            value[0],
            value.double(),
            value.half(),
            value.bfloat16(),
        ]
        others += [value.to("meta"), value.to_sparse(), value.numpy()]
        others += [value.transpose(0, -1), value.new_zeros(()).expand_as(value)]
    return choose.choice(others)


@pytest.mark.parametrize(
    ("function", "make"),
    [
        (_cpu.forward, forward_arguments),
        (_cpu.backward, backward_arguments),
        (_cpu.forward, stack_arguments),
        (_cpu.infer, infer_arguments),
    ],
)
@pytest.mark.slow
def test_no_argument_crashes_the_process(function, make, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__repr__", object.__repr__)  # each TypeError prints them all
    call(function, make())
    choose, refused = random.Random(0), 0
    for _ in range(2000):
        arguments = make()
        for name in choose.sample(sorted(arguments), choose.randint(1, 2)):
            arguments[name] = spoiled(arguments[name], choose)
        try:
            call(function, arguments)
        except (RuntimeError, TypeError):
            refused += 1
    assert 1000 < refused < 2000


def test_recycled_memory_is_never_shared_with_a_live_tensor():
    layer, inputs = CWTLSTM(4, 64, backend="native"), torch.randn(4, 50, 40, 4)
    expected = [layer(input)[0][-1].clone() for input in inputs]
    last_steps = [layer(input)[0][-1] for input in inputs]  # views, of outputs that are dropped
    assert torch.equal(torch.stack(last_steps), torch.stack(expected))


@pytest.mark.skipif(SANITIZED, reason="which aborts on such a size")
def test_memory_that_cannot_be_had_raises_what_torch_raises():
    layer, input = CWTLSTM(1, 64), torch.zeros(()).expand(2**22, 2**22, 1)
    for allocate in (lambda: torch.empty(2**50), lambda: layer(input)):
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
            allocate()


@pytest.mark.skipif(sys.platform != "linux" or SANITIZED, reason="reads /proc")
@pytest.mark.parametrize("megabytes", [1.05, 2.1])
def test_kept_outputs_take_little_more_than_their_size(megabytes):
    def mapped():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    layer, input = CWTLSTM(1, 16), torch.zeros(int(megabytes * 2**20 / 64 / 100), 100, 1)
    with torch.no_grad():
        layer(input)
        before = mapped()
        outputs = [layer(input)[0] for _ in range(60)]
    assert mapped() - before < 1.2 * sum(output.nbytes for output in outputs)


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-P", "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_the_environment_lowers_the_instruction_set():
    code = "from cwt_ext.backends.native import cpu; print(cpu.instruction_set())"
    assert run_python(code, CWT_CPU_ISA="baseline").stdout == "baseline\n"
    assert "avx2, neon_bf16 or baseline" in run_python(code, CWT_CPU_ISA="mmx").stderr


@pytest.mark.slow
def test_info_reports_the_threads_and_products_in_use():
    code = "import torch; torch.set_num_threads(4); from cwt_ext.cli.info import info; info(True)"
    facts = json.loads(run_python(code, OMP_THREAD_LIMIT="3", CWT_CPU_ISA="baseline").stdout)
    assert (facts["threads"], facts["instruction_set"]) == (3, "baseline")
    assert any(used.startswith("bfloat16 in float32") for used in facts["products"])


@pytest.mark.slow
def test_fewer_threads_than_torch_counts_on_are_enough():
    code = """
import torch, cwt_ext
torch.set_num_threads(4)
ours, theirs = cwt_ext.CWTLSTM(8, 256, periods=(1,)), torch.nn.LSTM(8, 256).double()
theirs.load_state_dict(ours.state_dict())
x = torch.randn(30, 2, 8)
output = ours(x)[0]
torch.set_num_threads(1)
print(torch.allclose(output.double(), theirs(x.double())[0], atol=1e-5))
"""
    assert run_python(code, OMP_THREAD_LIMIT="3").stdout == "True\n"


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="torch has no OpenMP")
def test_the_kernels_use_torchs_threads():
    CWTLSTM(1, 4)(torch.zeros(1, 1, 1))
    assert _cpu.threads_granted(2) == 2


@pytest.mark.skipif(not SANITIZED, reason="make sanitize only")
def test_a_sanitized_run_uses_a_sanitized_build():
    assert b"__asan_report" in Path(_cpu.__file__).read_bytes()
