import copy
import io
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from layer_helpers import VARIANTS, assert_same, loss_of, tensors
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree

from cwt_ext import CWTLSTM, ClockworkRNN, State


@pytest.mark.parametrize("cuts", [range(12), (0, 3, 4, 9, 11), (0, 5, 11)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_chunking_equals_one_call(build, randn, variant, cuts):
    layer, x = build(**VARIANTS[variant], num_layers=2), randn(11, 2, 3, requires_grad=True)
    outputs, state = [], None
    for start, stop in pairwise(cuts):
        output, state = layer(
            x[start:stop], state, clock=None if isinstance(state, State) else start
        )
        outputs.append(output)
    results = (torch.cat(outputs), state), layer(x)
    assert_same(*map(tensors, results))
    assert_same(*(torch.autograd.grad(loss_of(r), [x, *layer.parameters()]) for r in results))


def through_torch_save(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    "carry",
    [
        State.detach,
        copy.copy,
        copy.deepcopy,
        lambda state: pickle.loads(pickle.dumps(state)),
        lambda state: pytree.tree_map(torch.clone, state),
        through_torch_save,
    ],
)
@torch.no_grad()
def test_the_clock_survives(carry):
    layer, x = CWTLSTM(3, 7, periods=(1, 4)), torch.randn(9, 2, 3)
    state = carry(layer(x[:3])[1])
    output, final = layer(x[3:], state)
    torch.testing.assert_close(output, layer(x)[0][3:])
    assert (len(state), state.clock, final.clock) == (2, 3, 9)


@pytest.mark.parametrize(
    "drop",
    [
        tuple,
        lambda state: (state[0].detach(), state[1].detach()),
        lambda state: [part.data for part in state],
        lambda state: type(state)(part.clone() for part in state),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mid_cycle_state_without_its_clock_is_refused(build, randn, drop, mode):
    layer, x = build(num_layers=2), randn(9, 2, 3)
    with mode():
        bare = drop(layer(x[:3])[1])
        with pytest.raises(ValueError, match="clock="):
            layer(x[3:], bare)
        assert_same(layer(x[3:], bare, clock=3)[0], layer(x)[0][3:])


def test_a_mid_cycle_state_is_refused_even_if_it_is_still_zero():
    layer, x = ClockworkRNN(3, 7, periods=(2, 4)), torch.randn(9, 3)
    h = layer(x[:1])[1]
    assert not h.any()
    with pytest.raises(ValueError, match="clock="):
        layer(x[1:], h)


def test_a_bare_state_continues_from_the_end_of_a_cycle(build, randn):
    layer, x = build(periods=(1, 2, 3)), randn(12, 2, 3)
    h, c = layer(x[:6])[1]
    assert_same(layer(x[6:], (h.detach(), c.detach()))[0], layer(x)[0][6:])


def test_a_copied_state_on_a_short_chunk_is_refused_unless_zero():
    layer, x, zero = CWTLSTM(3, 7), torch.randn(1, 2, 3), torch.zeros(1, 2, 7)
    h, c = layer(x, (zero, zero))[1]
    with pytest.raises(ValueError, match="clock="):
        layer(x, (h.clone(), c.clone()))


def test_another_layers_bare_state_starts_a_new_sequence():
    encoder, decoder, x = CWTLSTM(3, 7), CWTLSTM(3, 7), torch.randn(5, 2, 3)
    h, c = encoder(x)[1]
    assert torch.equal(decoder(x, (h, c))[0], decoder(x, (h, c), clock=0)[0])


def test_the_example_in_nn_lstms_docs():
    layer = CWTLSTM(10, 20, 2)
    output, (h, c) = layer(torch.randn(5, 3, 10), (torch.randn(2, 3, 20), torch.randn(2, 3, 20)))
    assert (output.shape, h.shape, c.shape) == ((5, 3, 20), (2, 3, 20), (2, 3, 20))


def test_all_periods_1_never_asks_for_a_clock():
    layer, x = CWTLSTM(3, 7, periods=(1, 1)), torch.randn(2, 2, 3)
    state = layer(pack_sequence([x[:, 0], x[:1, 1]]))[1]
    assert torch.equal(layer(x[:1], state)[0], layer(x[:1], tuple(state))[0])


@pytest.mark.parametrize("clock", [np.int32(3), torch.tensor(3), 2**60 + 3])
def test_any_integer_is_a_clock(build, randn, clock):
    layer, x = build(periods=(1, 4)), randn(5, 2, 3)
    output, state = layer(x, clock=clock)
    assert_same(output, layer(x, clock=3)[0])
    assert state.clock == int(clock) + 5


@pytest.mark.parametrize(
    ("clock", "error"),
    [
        (-1, ValueError),
        (2**63, ValueError),
        (torch.tensor([1, 2, 3]), ValueError),
        (torch.tensor([[1, 2]]), ValueError),
        (torch.tensor([1, -2]), ValueError),
        (1.0, TypeError),
        (True, TypeError),
        (torch.tensor(1.0), TypeError),
    ],
)
def test_a_bad_clock_is_refused(clock, error):
    with pytest.raises(error, match="clock"):
        CWTLSTM(3, 7)(torch.zeros(5, 2, 3), clock=clock)


@pytest.mark.parametrize("dormant", ["reset", "hold"])
def test_the_longest_period_fires_on_time(build, randn, dormant):
    longest, x = 2**61 - 1, randn(5, 2, 3)
    layer, twin = (build(periods=(1, period), dormant=dormant) for period in (longest, 10))
    twin.load_state_dict(dict(layer.state_dict()))
    assert_same(tensors(layer(x, clock=longest - 2)), tensors(twin(x, clock=8)))
