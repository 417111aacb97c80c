import subprocess
import sys

import pytest
import torch
from layer_helpers import VARIANTS, assert_same, loss_of, random_state, tensors, with_gradients
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from cwt_ext import CWTLSTM, TemporalPatternAttention
from cwt_ext.backends.native import cpu
from cwt_ext.ops import library

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(module, backend="aot_eager", **options):
    return torch.compile(module, backend=backend, fullgraph=True, **options)


class Recorder(TorchDispatchMode):
    """Collects the arguments with which the package's operators are called."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "cwt_ext":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("variant", "packed"), [("reset", False), ("tanh", False), ("hold", True)])
def test_opcheck(build, randn, variant, packed):
    layer = build(**VARIANTS[variant], bidirectional=True)
    x = randn(5, 2, 3, requires_grad=True)
    rows = pack_sequence([x[:, 0], x[:3, 1]]) if packed else x
    with Recorder() as recorder:
        loss_of(layer(rows, random_state(layer, 2)[0], clock=3)).backward()
    assert len(recorder.calls) == 2
    for operator, arguments in recorder.calls.items():
        differentiable = operator is torch.ops.cwt_ext.layer.default
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, keep=differentiable: t.detach().requires_grad_(keep and t.requires_grad),
            arguments,
        )
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("variant", ["reset", "tanh"])
def test_one_graph_serves_every_length_and_batch(build, randn, variant):
    layer = build(**VARIANTS[variant], num_layers=2, bidirectional=True, batch_first=True)
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter, dynamic=True)
    counts = set()
    for batch, steps in [(2, 5), (4, 9), (6, 40)]:
        x = randn(batch, steps, 3, requires_grad=True)
        assert_same(*(with_gradients(run(x), x, *layer.parameters()) for run in (fast, layer)))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_the_graph_does_not_grow_with_length(build, randn):
    counter = CompileCounterWithBackend("eager")
    fast = compiled(build(), counter, dynamic=False)
    fast(randn(4, 2, 3))
    fast(randn(64, 2, 3))
    short, long = (len(module.graph.nodes) for module in counter.graphs)
    assert short == long


@pytest.mark.parametrize("by_keyword", [False, True])
@torch.no_grad()
def test_an_advancing_clock_does_not_recompile(build, randn, by_keyword):
    layer, x = build(periods=(1, 2, 3)), randn(20, 2, 3)
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(layer, counter, dynamic=None if by_keyword else False)
    outputs, state = [], None
    for clock, step in enumerate(x.split(1)):
        output, state = fast(step, state, clock=clock if by_keyword else None)
        outputs.append(output)
    assert_same(torch.cat(outputs), layer(x)[0])
    assert state.clock == 20
    assert counter.frame_count <= 3


def test_a_state_passes_between_eager_and_compiled_code(build, randn):
    layer, x = build(periods=(1, 4)), randn(9, 2, 3)
    middle = compiled(lambda x, state: layer(x, state.detach()))
    state = middle(x[3:6], layer(x[:3])[1].detach())[1]
    assert_same(layer(x[6:], state)[0], layer(x)[0][6:])


def test_traced_code_wants_a_clock_with_a_bare_state_on_a_short_chunk():
    layer, x, h = CWTLSTM(3, 7), torch.randn(2, 2, 3), torch.zeros(1, 2, 7)
    torch.testing.assert_close(compiled(layer)(x, (h, h))[0], layer(x)[0])
    with pytest.raises(RuntimeError, match="clock="):
        compiled(layer)(x[:1], (h, h))
    with pytest.raises(ValueError, match="clock="):
        torch.export.export(layer, (x[:1], (h, h.clone())))


def test_packed_rows_compile(build, randn):
    layer = build(bidirectional=True)
    fast = compiled(layer)
    for lengths in [(2, 5, 3), (4, 1, 5)]:
        rows = pack_sequence([randn(length, 3) for length in lengths], enforce_sorted=False)
        assert_same(*(with_gradients(run(rows), *layer.parameters()) for run in (fast, layer)))


def test_inductor(device, randn):
    layer = CWTLSTM(3, 7, batch_first=True, device=device, dtype=torch.float64)
    fast = compiled(layer, "inductor", dynamic=True)
    for x in (randn(4, 5, 3), randn(6, 12, 3)):
        assert_same(*(with_gradients(run(x), *layer.parameters()) for run in (fast, layer)))


def test_a_build_with_another_reserve_gets_another_graph_and_so_another_cache_entry(monkeypatch):
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3)

    def graph():
        torch.compiler.reset()
        counter = CompileCounterWithBackend("eager")
        compiled(layer, counter)(x)
        return counter.graphs[0].code

    before = graph()
    assert graph() == before
    usual = cpu.empty_reserve
    monkeypatch.setattr(cpu, "empty_reserve", lambda call: usual(call).repeat(2))
    assert graph() != before


def test_compiles_under_autocast_with_weight_norm(device):
    layer = parametrizations.weight_norm(CWTLSTM(3, 8, device=device), "weight_hh_l0")

    def loss(x):
        with torch.autocast(device.type, torch.bfloat16):
            return layer(x)[0].float().square().sum()

    fast = compiled(loss, dynamic=True)
    for shape in [(5, 2, 3), (12, 4, 3)]:
        x = torch.randn(shape, device=device)
        grads = [torch.autograd.grad(run(x), layer.parameters()) for run in (fast, loss)]
        torch.testing.assert_close(*grads)


def test_compiled_function_transforms():
    layer, rows = CWTLSTM(3, 4, periods=(1, 2), dtype=torch.float64), torch.randn(2, 2, 3).double()
    per_sample = torch.func.vmap(torch.func.grad(lambda row: layer(row)[0].sum()))
    assert_same(compiled(per_sample)(rows), per_sample(rows))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("variant", ["reset", "tanh"])
def test_export_with_free_length_and_batch(build, randn, variant, strict):
    layer = build(**VARIANTS[variant], num_layers=2)
    free = ({0: Dim("steps"), 1: Dim("batch")},)
    program = torch.export.export(layer, (randn(5, 2, 3),), dynamic_shapes=free, strict=strict)
    module = program.module()
    for x in (randn(1, 1, 3), randn(12, 4, 3)):
        assert_same(*(with_gradients(run(x), *run.parameters()) for run in (module, layer)))


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_program_streams(strict):
    layer, x = CWTLSTM(3, 7, periods=(1, 3)), torch.randn(6, 2, 3)
    state = layer(x[:1])[1]
    module = torch.export.export(layer, (x[:1], state), strict=strict).module()
    for step, expected in zip(x[1:].split(1), layer(x)[0][1:].split(1), strict=True):
        output, state = module(step, state)
        torch.testing.assert_close(output, expected)


def test_a_saved_program_loads_after_a_bare_import_that_needs_no_torch(tmp_path):
    layer, x = CWTLSTM(3, 7), torch.ones(5, 2, 3)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    script = """
import sys
import cwt_ext
assert "torch" not in sys.modules
import torch
print(torch.export.load(sys.argv[1]).module()(torch.ones(5, 2, 3))[0].sum().item())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "layer.pt2"])
    assert float(printed) == pytest.approx(layer(x)[0].sum().item())


class OutputOnly(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_jit_trace_records_the_layer_and_not_its_result(build, randn):
    layer, x = build(), randn(8, 4, 3)
    assert_same(torch.jit.trace(OutputOnly(layer), randn(5, 2, 3))(x), layer(x)[0])


def test_eager_calls_do_not_go_through_the_operator(build, randn, monkeypatch):
    monkeypatch.setattr(library, "layer", None)
    assert tensors(build()(randn(5, 2, 3)))[0].shape == (5, 2, 7)


def test_compiled_training_keeps_the_reserve_and_so_runs_forward_once(monkeypatch):
    loss = compiled(CWTLSTM(3, 7))(torch.randn(5, 2, 3))[0].sum()
    monkeypatch.setattr(cpu, "forward", None)
    loss.backward()


def test_compiled_training_may_edit_the_output_in_place():
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3)
    edited = compiled(layer)(x)[0].mul_(3), layer(x)[0] * 3
    gradients = (torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in edited)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("periods", [(1, 2), (1, 8)])
def test_an_exported_bare_state_leaves_the_length_free_and_is_checked_on_each_call(periods):
    layer, x, zero = CWTLSTM(3, 7, periods=periods), torch.randn(9, 2, 3), torch.zeros(1, 2, 7)
    free = ({0: Dim("steps")}, ({}, {}))
    module = torch.export.export(layer, (x, (zero, zero.clone())), dynamic_shapes=free).module()
    torch.testing.assert_close(module(x[:1], (zero, zero))[0], layer(x[:1])[0])
    torch.testing.assert_close(module(x, (zero, zero + 1))[0], layer(x, (zero, zero + 1))[0])
    with pytest.raises(RuntimeError, match="clock="):
        module(x[:1], (zero, zero + 1))


def test_a_bare_state_and_attention_compile_with_a_free_length():
    layer, attention = CWTLSTM(3, 7), TemporalPatternAttention(7, 3)

    def model(x):
        zeros = x.new_zeros(1, x.shape[1], 7)
        return attention(layer(x, (zeros, zeros))[0][-3:])

    fast = compiled(model, dynamic=True)
    for x in (torch.randn(5, 2, 3), torch.randn(8, 4, 3)):
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_compiled_autograd_after_an_eager_call():
    layer, x = CWTLSTM(3, 7), torch.randn(5, 2, 3)
    expected = torch.autograd.grad(3 * layer(x)[0].sum(), layer.parameters())
    loss = layer(x)[0].mul_(3).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([parameter.grad for parameter in layer.parameters()], expected)
