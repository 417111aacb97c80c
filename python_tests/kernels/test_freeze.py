"""`freeze`, against the model that it copies."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from cwt_ext import CWTLSTM, ClockworkRNN, _cpu, accelerate, freeze

LIMITS = {torch.float32: 1e-5, torch.bfloat16: 0.02, torch.int8: 0.04}
LAYERS = {
    "LSTM": nn.LSTM,
    "GRU": nn.GRU,
    "RNN": nn.RNN,
    "ReLU": partial(nn.RNN, nonlinearity="relu"),
    "reset": CWTLSTM,
    "hold": partial(CWTLSTM, periods=(1, 3), dormant="hold"),
    "ClockworkRNN": partial(ClockworkRNN, periods=(1, 2)),
}
every_dtype = pytest.mark.parametrize("dtype", LIMITS, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def flat(results):
    output, state = results
    output = output.data if isinstance(output, PackedSequence) else output
    return [output, *(state if isinstance(state, tuple) else [state])]


def error(actual, expected):
    pairs = zip(flat(actual), flat(expected), strict=True)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


@every_dtype
@pytest.mark.parametrize("layout", ["steps first", "batch first", "unbatched", "packed"])
@pytest.mark.parametrize("kind", LAYERS)
def test_stacks_in_both_directions(kind, layout, dtype):
    options = {"bidirectional": True, "batch_first": layout == "batch first", "dropout": 0.5}
    layer = LAYERS[kind](40, 100, 3, bias=layout != "unbatched", **options)
    frozen, input = freeze(layer, dtype), torch.randn(7, 7, 40)
    if layout == "packed":
        input = pack_padded_sequence(input, [3, 7, 1, 6, 6, 2, 7], enforce_sorted=False)
    input = input[0] if layout == "unbatched" else input
    first, second = frozen(input), frozen(input)  # which take different ways to the kernels
    assert error(first, layer.eval()(input)) < LIMITS[dtype]
    assert error(second, first) == 0
    assert {part.dtype for part in flat(first)} == {torch.float32}


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("units", range(20, 120, 9))
def test_one_row_repeats_bit_for_bit(units, steps):
    """Successive calls go through the weights in opposite directions."""
    layer, input = accelerate(nn.LSTM(40, units)), torch.randn(steps, 1, 40)
    for model in (layer, *(freeze(layer, dtype) for dtype in LIMITS)):
        assert error(model(input), model(input)) == 0


@pytest.mark.skipif(_cpu.instruction_set() == "baseline", reason="may compute in float32")
def test_narrower_weights_are_really_used():
    layer, input = nn.LSTM(64, 64), torch.randn(9, 3, 64)
    errors = [error(freeze(layer, dtype)(input), layer(input)) for dtype in LIMITS]
    assert 3 * errors[0] < errors[1] < errors[2] / 2


@every_dtype
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "reset", "hold"])
def test_streaming_equals_one_call(kind, dtype):
    frozen, input = freeze(LAYERS[kind](40, 100, 2), dtype), torch.randn(9, 2, 40)
    outputs, state = [], None
    for step in input.split(1):
        output, state = frozen(step, state)
        outputs.append(output)
    # Sums in another order may round a narrowed value the other way.
    assert error((torch.cat(outputs), state), frozen(input)) < LIMITS[dtype] / 4


@every_dtype
@pytest.mark.parametrize("timing", ["resets", "clocks", "align"])
def test_resets_clocks_and_alignment(timing, dtype):
    layer = CWTLSTM(40, 100, 2, bidirectional=True, align="end" if timing == "align" else "start")
    input = torch.randn(9, 4, 40)
    options = {
        "resets": {"resets": torch.rand(9, 4) < 0.3},
        "clocks": {"clock": torch.arange(4)},
        "align": {},
    }[timing]
    assert error(freeze(layer, dtype)(input, **options), layer(input, **options)) < LIMITS[dtype]


@every_dtype
@pytest.mark.parametrize("weights_follow", [False, True])
@pytest.mark.parametrize("decades", [(-6, -3), (-3, 1), (-2, 2), (0, 4)])
def test_inputs_of_very_different_scales(decades, weights_follow, dtype):
    layer, scales = nn.LSTM(64, 64), torch.logspace(*decades, 64)
    if weights_follow:
        layer.weight_ih_l0.data /= scales
    input = torch.randn(30, 8, 64) * scales
    input[:, 0] = 0
    assert error(freeze(layer, dtype)(input), layer(input)) < max(LIMITS[dtype], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
def test_a_trained_model_keeps_its_outputs_and_its_loss(autocast):
    layer, head = CWTLSTM(40, 64, 2, periods=(1,)), nn.Linear(64, 1)
    optimiser = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.01)

    def loss(layer, input):  # recall a value from three steps before
        return (head(layer(input)[0])[3:, :, 0].float() - input[:-3, :, 0]).square().mean()

    for _ in range(200):
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            value = loss(layer, torch.randn(12, 32, 40))
        value.backward()
        optimiser.step()
    input = torch.randn(12, 256, 40)
    assert loss(layer, input) < 0.03
    for dtype, limit in LIMITS.items():
        assert error(freeze(layer, dtype)(input), layer(input)) < limit
        assert loss(freeze(layer, dtype), input) < 1.05 * loss(layer, input)


@every_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(value, dtype):
    layer, input = CWTLSTM(64, 64, periods=(1,)), torch.randn(4, 3, 64)
    input[1, 1, 5] = value
    actual, expected = freeze(layer, dtype)(input)[0], layer(input)[0]
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0, equal_nan=True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(9, 40), Doubling(40, 64)

    def forward(self, words):
        self.rnn.flatten_parameters()
        self.last = self.rnn(self.embedding(words))
        return self.last


class Doubling(nn.LSTM):
    def forward(self, input):
        return super().forward(2 * input)


@every_dtype
def test_the_copy_is_apart_from_its_model_and_pickles(dtype):
    model, words = Tagger(), torch.randint(9, (5, 2))
    expected = model(words)
    frozen = freeze(model, dtype)
    assert type(model.rnn) is Doubling
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    for parameter in model.parameters():
        parameter.data.zero_()
    results = frozen(words)
    assert error(results, expected) < LIMITS[dtype]

    file = io.BytesIO()
    torch.save(frozen, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (saved, pickle.loads(pickle.dumps(frozen)), copy.deepcopy(frozen)):
        assert error(other(words), results) == 0


@pytest.mark.parametrize("kind", ["LSTM", "reset"])
def test_loading_a_state_dict_packs_again(kind):
    frozen, other = freeze(LAYERS[kind](40, 64)), LAYERS[kind](40, 64)
    input = torch.randn(4, 2, 40)
    frozen(input)
    frozen.load_state_dict(other.state_dict())
    assert error(frozen(input), other(input)) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        partial(prune.l1_unstructured, name="weight_hh_l0", amount=0.5),
        partial(parametrizations.weight_norm, name="weight_hh_l0"),
        nn.Module.double,
    ],
)
@pytest.mark.parametrize("kind", ["LSTM", "reset"])
def test_pruned_parametrized_and_float64_layers(kind, change):
    layer, input = change(LAYERS[kind](40, 64)), torch.randn(4, 2, 40)
    expected = layer(input.to(layer.weight_ih_l0.dtype))
    frozen = freeze(layer)
    assert error(frozen(input), expected) < 1e-5
    assert error(frozen(input), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projections_stay_with_torch():
    layer, input = nn.LSTM(5, 8, proj_size=3), torch.randn(4, 2, 5)
    assert error(freeze(layer, torch.int8)(input), layer(input)) < 1e-6


@pytest.mark.parametrize("kind", ["GRU", "reset"])
def test_backward_is_refused_but_a_head_can_train(kind):
    frozen, head = freeze(LAYERS[kind](5, 8)), nn.Linear(8, 1)
    head(frozen(torch.randn(4, 2, 5))[0]).sum().backward()
    assert head.weight.grad.any()
    with pytest.raises(RuntimeError, match="frozen layer has no backward pass"):
        frozen(torch.randn(4, 2, 5, requires_grad=True))[0].sum().backward()


@pytest.mark.parametrize("kind", ["LSTM", "reset"])
def test_autocast_and_inference_mode_change_nothing(kind):
    layer, input = LAYERS[kind](40, 64), torch.randn(4, 2, 40).bfloat16()
    with torch.inference_mode(), torch.autocast("cpu"):
        results = freeze(layer)(input)
    assert error(results, layer(input.float())) < 1e-5


def test_threads_share_a_frozen_layer():
    layer = nn.LSTM(40, 200)
    frozen, inputs = freeze(layer, torch.int8), [torch.randn(5, n, 40) for n in (1, 9, 2, 30) * 4]
    with ThreadPoolExecutor(4) as pool:
        for input, results in zip(inputs, pool.map(frozen, inputs), strict=True):
            assert error(results, layer(input)) < LIMITS[torch.int8]


def test_mistakes_are_named():
    layer = nn.LSTM(5, 8)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        freeze(layer.state_dict())
    with pytest.raises(ValueError, match="dtype must be one of"):
        freeze(layer, torch.float16)
    with pytest.raises(ValueError, match="weight_ih_l0 is on meta"):
        freeze(nn.LSTM(5, 8, device="meta"))
    with pytest.raises(RuntimeError, match="Expected 5, got 6"):
        freeze(layer)(torch.randn(4, 2, 6))
    with pytest.raises(RuntimeError, match=r"was moved to torch\.float64"):
        freeze(layer).double()(torch.randn(4, 2, 5).double())


@pytest.mark.parametrize("kind", [torch.nn.LSTM, CWTLSTM])
def test_borrowed_weights_serve_one_call_and_thawed_ones_are_refused_a_gradient(kind):
    own, other, x = kind(6, 16), kind(6, 16), torch.randn(9, 5, 6)
    frozen = freeze(own)
    for _ in range(2):
        borrowed = torch.func.functional_call(frozen, other.state_dict(), x)
        torch.testing.assert_close([borrowed[0], frozen(x)[0]], [other(x)[0], own(x)[0]])
    with pytest.raises(RuntimeError, match="no backward pass"):
        frozen.requires_grad_()(x)[0].sum().backward()
