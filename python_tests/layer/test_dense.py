"""`LSTM`, `GRU`, `RNN` and `accelerate`, against torch's own layers."""

import copy
import io
import pickle
import re
from unittest import mock

import pytest
import torch
from layer_helpers import assert_same, module_info, tensors, with_gradients
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_sequence

import cwt_ext
from cwt_ext import _cpu, accelerate

KINDS = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])


@pytest.fixture
def kernel_calls():
    with mock.patch.object(_cpu, "forward", wraps=_cpu.forward) as spy:
        yield spy


def pair(kind, *arguments, **options):
    theirs = kind(*arguments, dtype=torch.float64, **options)
    return accelerate(copy.deepcopy(theirs)), theirs


@KINDS
def test_torchs_own_samples(kind, device, kernel_calls):
    info = module_info(kind)
    samples = info.module_inputs_func(info, device, torch.float64, False, training=True)
    assert len(samples) >= 16
    for sample in samples:
        options = sample.constructor_input.kwargs | {"device": device, "dtype": torch.float64}
        ours, theirs = getattr(cwt_ext, kind.__name__)(**options), kind(**options)
        ours.load_state_dict(theirs.state_dict())
        kernel_calls.reset_mock()
        results = [layer(*sample.forward_input.args) for layer in (ours, theirs)]
        assert [*map(type, results[0])] == [*map(type, results[1])]
        assert_same(
            *map(with_gradients, results, *zip(ours.parameters(), theirs.parameters(), strict=True))
        )
        assert kernel_calls.called == (device.type == "cpu" and not options.get("proj_size"))


@KINDS
@pytest.mark.parametrize(
    "arguments",
    [
        (torch.zeros(0, 2, 3),),
        (torch.zeros(3),),
        (torch.zeros(5, 2, 4),),
        (torch.zeros(5, 2, 3).double(),),
        (torch.zeros(5, 2, 3), torch.zeros(2, 1, 3, 7)),
        (torch.zeros(5, 2, 3), (torch.zeros(2, 7),) * 2),
        ([1.0, 2.0],),
    ],
)
def test_errors_are_torchs(kind, arguments):
    with pytest.raises(Exception) as expected:
        kind(3, 7)(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        accelerate(kind(3, 7))(*arguments)


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("packed", [False, True])
def test_dropout_draws_torchs_masks(kind, dtype, packed):
    theirs = kind(3, 7, 3, dropout=0.4, bidirectional=True, batch_first=True, dtype=dtype)
    x = torch.randn(4, 5, 3, dtype=dtype)
    x = pack_sequence([x[0, :2], x[1]], enforce_sorted=False) if packed else x
    results = []
    for layer in (theirs, accelerate(copy.deepcopy(theirs))):
        torch.manual_seed(1)
        results.append([*tensors(layer(x)), torch.rand(1)])
    torch.testing.assert_close(*results)


@KINDS
def test_autocast_gives_torchs_dtypes(kind):
    theirs, x = kind(3, 8), torch.randn(5, 2, 3)
    with torch.autocast("cpu", torch.bfloat16):
        try:
            expected = tensors(theirs(x))
        except RuntimeError as error:
            pytest.skip(f"torch cannot do this here: {error}")
        actual = tensors(accelerate(theirs)(x))
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"), [(nn.LSTM, {}), (nn.LSTM, {"proj_size": 2}), (nn.GRU, {}), (nn.RNN, {})]
)
@pytest.mark.parametrize("steps", [1, 12])
def test_resets_replace_the_loop_of_reinforcement_learning(kind, options, steps):
    ours, theirs = pair(kind, 3, 7, 2, batch_first=True, **options)
    x, resets = torch.randn(5, steps, 3).double(), torch.rand(5, steps) < 0.3
    state = start = torch.utils._pytree.tree_map(torch.detach, theirs(x)[1])
    outputs = []
    for step, done in zip(x.split(1, 1), resets.T, strict=True):
        kept = torch.utils._pytree.tree_map(lambda part, done=done: part * ~done[:, None], state)
        output, state = theirs(step, kept)
        outputs.append(output)
    assert_same(
        with_gradients(ours(x, start, resets=resets), *ours.parameters()),
        with_gradients((torch.cat(outputs, 1), state), *theirs.parameters()),
    )


class Doubling:
    def forward(self, x):
        return super().forward(2 * x)


class Encoder(Doubling, nn.GRU):
    def __init__(self, width):
        super().__init__(width, width)


class Model(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.layer, self.head = kind(3, 4, 2), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.layer(x)[0])


def reloaded(module):
    torch.save(module, saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "carry", [accelerate, copy.deepcopy, reloaded, lambda m: pickle.loads(pickle.dumps(m, 0))]
)
def test_a_users_subclass_keeps_its_code_and_its_type(carry, kernel_calls):
    encoder, x = Encoder(3), torch.randn(5, 2, 3)
    expected, text = encoder(x), repr(encoder)
    assert accelerate(encoder) is encoder
    twin = carry(encoder)
    torch.testing.assert_close(twin(x), expected)
    assert isinstance(twin, Encoder) and repr(twin) == text
    assert kernel_calls.call_count == 1


def test_optimisers_hooks_and_state_dicts_made_before_still_serve(kernel_calls):
    theirs, x = Model().double(), torch.randn(5, 2, 3).double()
    ours, seen = copy.deepcopy(theirs), []
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    ours.layer.register_forward_hook(lambda *_: seen.append(True))
    accelerate(ours)
    for model, optimiser in [*zip((ours, theirs), optimisers, strict=True)] * 2:
        model(x).square().sum().backward()
        optimiser.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert (len(seen), kernel_calls.call_count) == (2, 2)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("kind", [lambda: nn.GRU(3, 3), lambda: Encoder(3)])
def test_parametrizations_come_and_go(kind, first, kernel_calls):
    layer, x = kind(), torch.randn(5, 2, 3)
    expected = layer(x)
    parametrizations.weight_norm(accelerate(layer) if first else layer, "weight_hh_l0")
    torch.testing.assert_close(copy.deepcopy(accelerate(layer))(x), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    torch.testing.assert_close(layer(x), expected)
    assert type(layer) is type(accelerate(kind()))
    assert kernel_calls.call_count == 2


def test_weights_are_never_stale():
    layers, x = pair(nn.LSTM, 3, 7), torch.randn(5, 2, 3).double()
    other = {name: 2 * weight for name, weight in layers[0].named_parameters()}
    assert_same(*(tensors(torch.func.functional_call(layer, other, x)) for layer in layers))
    assert_same(*(tensors(layer(x)) for layer in layers))
    for layer in layers:
        prune.l1_unstructured(layer, "weight_hh_l0", 0.5)
    assert_same(*(with_gradients(layer(x), *layer.parameters()) for layer in layers))


@pytest.mark.parametrize("input", [torch.ones(5, 2, 3), pack_sequence([torch.ones(5, 3)])])
def test_a_parametrized_weight_is_computed_no_more_often_than_torch_does(input):
    def computations(layer):
        parametrize.register_parametrization(layer, "weight_hh_l0", counted := nn.Tanh())
        counted.register_forward_hook(spy := mock.Mock(return_value=None))
        layer(input)
        return spy.call_count

    assert 0 < computations(cwt_ext.LSTM(3, 7)) <= computations(nn.LSTM(3, 7))


@KINDS
def test_second_derivatives(kind):
    x, found = torch.randn(5, 2, 3).double().requires_grad_(), []
    for layer in pair(kind, 3, 7):
        (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), layer.parameters()))
    assert_same(*found)


def through_onnx(dynamo):
    def convert(model, x, folder):
        onnxruntime = pytest.importorskip("onnxruntime")
        torch.onnx.export(model, (x,), folder / "m.onnx", input_names=["x"], dynamo=dynamo)
        session = onnxruntime.InferenceSession(folder / "m.onnx")
        return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return convert


def with_rnns_allowed(model, x, _):
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    return torch._dynamo.config.patch(allow_rnn=True)(lambda x: compiled(x))


TRACERS = {
    "script": lambda model, x, _: torch.jit.script(model),
    "trace": lambda model, x, _: torch.jit.trace(model, x),
    "fx": lambda model, x, _: torch.fx.symbolic_trace(model),
    "export": lambda model, x, _: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x, _: torch.export.export(model, (x,), strict=True).module(),
    "whole graph": with_rnns_allowed,
    "onnx": through_onnx(dynamo=True),
    "onnx by trace": through_onnx(dynamo=False),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_every_tracer_that_takes_torchs_layers(kind, tracer, tmp_path):
    if tracer in ("script", "trace") and not hasattr(torch.jit, tracer):
        pytest.skip("this torch has no TorchScript")
    torch.compiler.reset()
    model, (example, x) = Model(kind).eval(), torch.randn(2, 5, 2, 3)
    expected = model(x)
    torch.testing.assert_close(TRACERS[tracer](accelerate(model), example, tmp_path)(x), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_model_stays_on_the_kernels_after_it_is_scripted(kernel_calls):
    model, x = accelerate(Model(nn.LSTM)).eval(), torch.randn(5, 2, 3)
    scripted = torch.jit.script(model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model, model):
        kernel_calls.reset_mock()
        torch.testing.assert_close(each(x), scripted(x))
        assert kernel_calls.call_count == 1


@pytest.mark.slow
def test_a_compiled_model_breaks_its_graph_only_where_torch_does_and_uses_the_kernels(kernel_calls):
    from torch._dynamo.testing import CompileCounter

    model, x, counts = Model(), torch.randn(5, 2, 3), []
    expected = model(x)
    for _ in range(2):
        torch.compiler.reset()
        counter = CompileCounter()
        torch.testing.assert_close(torch.compile(model, backend=counter)(x), expected)
        counts.append(counter.frame_count)
        accelerate(model)
    assert counts[0] == counts[1]
    assert kernel_calls.call_count == 1


@pytest.mark.slow
def test_exported_resets_stay_an_input():
    layer, x = cwt_ext.GRU(3, 4), torch.randn(6, 2, 3)
    example, resets = torch.rand(2, 6, 2) < 0.4
    module = torch.export.export(layer, (x,), {"resets": example.clone()}).module()
    torch.testing.assert_close(module(x, resets=resets), layer(x, resets=resets))


def test_accelerate_takes_only_modules():
    with pytest.raises(TypeError, match="got dict"):
        accelerate({})


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_wide_gru_leaves_single_training_steps_to_torch(kernel_calls, batch_first):
    layer = cwt_ext.GRU(3, 256, batch_first=batch_first)
    step, steps = (torch.randn(n, 4, 3).transpose(0, int(batch_first)) for n in (1, 3))
    layer(step)
    assert not kernel_calls.called
    layer(steps)
    with torch.no_grad():
        layer(step)
    assert kernel_calls.call_count == 2
