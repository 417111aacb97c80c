"""Each backend against things that owe nothing to it: hand-worked figures and torch's layers."""

import random
from itertools import product

import pytest
import torch
from layer_helpers import assert_same, on_reference, random_state, tensors, with_gradients
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from cwt_ext import CWTLSTM, ClockworkRNN
from cwt_ext.backends import reference

WORKED = {
    "reset": [[0.174270, 0], [0.486518, 0.369606], [0.092497, 0], [0.152732, 0.076919]],
    "hold": [[0.174270, 0], [0.486518, 0.369606], [0.092497, 0.369606], [0.191223, 0.278595]],
}


@pytest.mark.parametrize("dormant", WORKED)
def test_worked_example(build, dormant):
    layer = build(CWTLSTM, 1, 2, bias=False, periods=(1, 2), dormant=dormant)
    nn.init.constant_(layer.weight_ih_l0, 0.5)
    nn.init.constant_(layer.weight_hh_l0, 0.25)
    output, _ = layer(layer.weight_ih_l0.new_tensor([[1], [2], [-1], [0.5]]))
    torch.testing.assert_close(output, output.new_tensor(WORKED[dormant]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (CWTLSTM, nn.LSTM, {}),
        (CWTLSTM, nn.LSTM, {"bias": False}),
        (ClockworkRNN, nn.RNN, {}),
        (ClockworkRNN, nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_all_periods_1_is_the_torch_layer(build, randn, device, ours, theirs, options, packed):
    options = options | {"num_layers": 2, "bidirectional": True, "batch_first": True}
    layer = build(ours, periods=(1, 1), **options)
    rival = theirs(3, 7, **options, device=device, dtype=torch.float64)
    rival.load_state_dict(layer.state_dict())
    x = randn(3, 5, 3, requires_grad=True)
    state, parts = random_state(layer, 3)

    def evaluate(module):
        rows = pack_sequence([x[0, :2], x[1], x[2, :4]], enforce_sorted=False) if packed else x
        return with_gradients(module(rows, state), x, *parts, *module.parameters())

    assert_same(evaluate(layer), evaluate(rival))


def test_each_gate_reads_exactly_the_units_that_are_no_faster(monkeypatch):
    layer = CWTLSTM(2, 7, periods=(2, 1, 4, 2), group_sizes=(1, 2, 3, 1), dtype=torch.float64)
    periods = torch.tensor([2, 1, 1, 4, 4, 4, 2])
    x, h = torch.randn(1, 2).double(), torch.randn(1, 7).double()
    for gate in range(4):
        monkeypatch.setattr(
            reference, "activate", lambda _, x, h, __, c, gate=gate: ((x + h)[gate], c)
        )
        jacobian = torch.autograd.functional.jacobian(
            lambda h: reference.step(layer.layer_config, layer.all_weights[0], 4, x, h, h)[0], h
        )
        assert torch.equal(jacobian.squeeze() != 0, periods[None, :] >= periods[:, None])


@pytest.mark.parametrize("dormant", ["reset", "hold"])
def test_unwired_weights_are_never_read_and_get_zero_gradient(build, randn, dormant):
    layer = build(periods=(2, 1, 3), group_sizes=(2, 3, 2), dormant=dormant)
    periods = torch.tensor([2, 2, 1, 1, 1, 3, 3])
    unwired = (periods[None, :] < periods[:, None]).repeat(4, 1)
    x, (state, _) = randn(7, 2, 3), random_state(layer, 2)
    expected = with_gradients(layer(x, state, clock=5), layer.weight_hh_l0)
    layer.weight_hh_l0.data[unwired] = torch.nan
    assert_same(with_gradients(layer(x, state, clock=5), layer.weight_hh_l0), expected)
    assert torch.equal(expected[-1].cpu() == 0, unwired)


@pytest.mark.parametrize("dormant", ["reset", "hold"])
def test_the_reverse_direction_visits_the_same_positions_backwards(build, randn, dormant):
    both = build(periods=(1, 2, 4), dormant=dormant, bidirectional=True)
    one = build(periods=(1, 2, 4), dormant=dormant)
    one.load_state_dict({name: getattr(both, f"{name}_reverse") for name in one.state_dict()})
    x = randn(6, 2, 3)
    # Backwards the times are 6, 5, 4, ..., which fire as 2, 3, 4, ... do.
    output, (h, c) = one(x.flip(0), clock=1)
    actual, (both_h, both_c) = both(x)
    assert_same([actual[..., 7:], both_h[1:], both_c[1:]], [output.flip(0), h, c])


@pytest.mark.parametrize(("seed", "name"), list(product(range(60), ["stock", "native"])))
def test_random_layers_match_the_reference(seed, name, device, randn):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    periods = rng.choices([1, 1, 2, 2, 3, 4, 5, 6, 13], k=rng.randint(1, 4))
    sizes = [rng.randint(1, 3) for _ in periods]
    kind, options = rng.choice(
        [(CWTLSTM, {"dormant": dormant}) for dormant in ("reset", "reset", "hold")]
        + [(ClockworkRNN, {"nonlinearity": rng.choice(["tanh", "relu"])})]
    )
    options |= {flag: rng.random() < 0.5 for flag in ("bias", "bidirectional")}
    options |= {"periods": periods, "group_sizes": sizes, "num_layers": rng.choice([1, 1, 2])}
    layer = kind(2, sum(sizes), **options, backend=name, device=device, dtype=torch.float64)
    x = randn(rng.randint(1, 12), rng.randint(1, 4), 2, requires_grad=True)
    lengths = [rng.randint(1, len(x)) for _ in range(x.shape[1])] if rng.random() < 0.4 else []
    state, parts = random_state(layer, x.shape[1]) if rng.random() < 0.7 else (None, [])
    clock = rng.choice([0, rng.randrange(60), 2**40 + rng.randrange(60)])

    def evaluate(module):
        rows = [x[:length, row] for row, length in enumerate(lengths)]
        result = module(
            pack_sequence(rows, enforce_sorted=False) if rows else x, state, clock=clock
        )
        assert all(tensor.is_contiguous() for tensor in tensors(result))
        return with_gradients(result, x, *parts, *module.parameters())

    assert_same(evaluate(layer), evaluate(on_reference(layer)))
