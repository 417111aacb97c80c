"""Resets, a clock for each row and `align="end"`, against plain calls on one row at a time."""

import math
from itertools import pairwise

import pytest
import torch
from layer_helpers import VARIANTS, assert_same, loss_of, random_state, tensors, with_gradients
from torch.export import Dim
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from cwt_ext import CWTLSTM, ClockworkRNN, State

RESETS = torch.tensor(
    [
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
        [1, 0, 0, 1, 1, 0, 0, 0, 0],
        [0, 0, 1, 0, 0, 0, 0, 0, 1],
        [0, 1, 0, 0, 0, 0, 1, 0, 0],
    ],
    dtype=torch.bool,
).T
CLOCKS = torch.tensor([5, 2, 0, 7])


def as_state(parts):
    return tuple(parts) if len(parts) == 2 else parts[0]


def row_by_episodes(layer, x, parts, resets, clock):
    """One row's output and final state, from a plain call for each of its episodes."""
    edges = sorted({0, len(x), *resets.nonzero().flatten().tolist()})
    reverse = (torch.arange(len(parts[0])) % 2 * layer.bidirectional == 1)[:, None].to(x.device)
    results = []
    for start, stop in pairwise(edges):
        continues = not resets[start]
        keep = torch.where(reverse, stop == len(x), continues)
        state = as_state([part * keep for part in parts])
        results.append(tensors(layer(x[start:stop], state, clock=int(clock) * continues)))
    finals = [a.where(reverse, b) for a, b in zip(results[0][1:], results[-1][1:], strict=True)]
    return [torch.cat([result[0] for result in results]), *finals]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("variant", ["reset", "hold", "tanh"])
def test_resets_and_clocks_equal_each_episode_alone(build, randn, variant, packed):
    layer = build(**VARIANTS[variant], num_layers=2, bidirectional=packed)
    x, (state, parts) = randn(9, 4, 3, requires_grad=True), random_state(layer, 4)
    lengths = (4, 9, 3, 7) if packed else (9,) * 4
    rows, masks = ([t[:n, row] for row, n in enumerate(lengths)] for t in (x, RESETS))
    if packed:
        input, resets = (pack_sequence(t, enforce_sorted=False) for t in (rows, masks))
    output, final = layer(
        input if packed else x, state, clock=CLOCKS, resets=resets if packed else RESETS
    )
    outputs = unpack_sequence(output) if packed else output.unbind(1)
    actual = torch.cat(outputs), as_state(tensors((output, final))[1:])

    layer.backend = "reference"
    alone = [
        row_by_episodes(layer, rows[row], [part[:, row] for part in parts], masks[row], CLOCKS[row])
        for row in range(4)
    ]
    outputs, *finals = zip(*alone, strict=True)
    expected = torch.cat(outputs), as_state([torch.stack(part, 1) for part in finals])
    sources = x, *parts, *layer.parameters()
    assert_same(with_gradients(actual, *sources), with_gradients(expected, *sources))
    if isinstance(final, State):
        assert final.clock.tolist() == ([9, 5, 1, 1] if packed else [14, 5, 1, 3])


@pytest.mark.parametrize("cuts", [range(10), (0, 2, 3, 9)])
def test_any_chunking_with_resets_equals_one_call(build, randn, cuts):
    layer, x = build(**VARIANTS["hold"], batch_first=True), randn(4, 9, 3)
    outputs, state = [], None
    for start, stop in pairwise(cuts):
        output, state = layer(x[:, start:stop], state, resets=RESETS.T[:, start:stop])
        outputs.append(output)
    whole = layer(x, resets=RESETS.T)
    assert_same(tensors((torch.cat(outputs, 1), state)), tensors(whole))
    assert torch.equal(state.clock, whole[1].clock)
    assert_same(layer(x[1], resets=RESETS[:, 1])[0], whole[0][1])


def test_a_reset_clears_a_state_that_is_not_a_number(build, randn):
    layer, x = build(), randn(9, 4, 3)
    x[1, 2] = math.nan
    assert layer(x, resets=RESETS)[0][2:].isfinite().all()


def test_a_state_continues_after_rows_of_unequal_length(build, randn):
    layer, x, lengths = build(**VARIANTS["hold"]), randn(9, 3, 3), (2, 5, 3)
    heads = [x[:length, row] for row, length in enumerate(lengths)]
    state = layer(pack_sequence(heads, enforce_sorted=False))[1]
    assert state.clock.tolist() == list(lengths)
    tails = torch.stack([x[length : length + 4, row] for row, length in enumerate(lengths)], 1)
    output, whole = layer(tails, state.detach())[0], layer(x)[0]
    for row, length in enumerate(lengths):
        assert_same(output[:, row], whole[length : length + 4, row])
    with pytest.raises(ValueError, match="clock="):
        layer(tails, tuple(state))
    assert layer(pack_sequence(x.unbind(1)))[1].clock == 9


@pytest.mark.parametrize(
    "rows", [[3, 1, 1], torch.tensor([2, 0]), torch.tensor([True, False, True, True]), slice(1, 3)]
)
@pytest.mark.parametrize("resets", [None, RESETS])
def test_selected_rows_keep_their_clocks(rows, resets):
    layer, x = CWTLSTM(3, 7, periods=(1, 4), dormant="hold"), torch.randn(9, 4, 3)
    state = layer(x, resets=resets)[1]
    expected = layer(x, state)[0][:, rows]
    torch.testing.assert_close(layer(x[:, rows], state.select(rows))[0], expected)


@pytest.mark.parametrize("lengths", [(7, 7), (2, 7, 5, 1)])
@pytest.mark.parametrize("variant", ["reset", "hold", "relu"])
def test_aligned_rows_end_on_a_firing_in_each_direction(build, randn, variant, lengths):
    layer = build(**VARIANTS[variant], bidirectional=True, align="end")
    plain = build(**VARIANTS[variant], bidirectional=True, backend="reference")
    plain.load_state_dict(layer.state_dict())
    rows, cycle = [randn(length, 3) for length in lengths], math.lcm(*layer.periods)
    state, parts = random_state(layer, len(rows))
    packed = len(set(lengths)) > 1
    result = layer(pack_sequence(rows, False) if packed else torch.stack(rows, 1), state)
    outputs = unpack_sequence(result[0]) if packed else result[0].unbind(1)
    for index, row in enumerate(rows):
        own = as_state([part[:, index] for part in parts])
        forward, reverse = (tensors(plain(row, own, clock=c % cycle)) for c in (-len(row), -1))
        assert_same(outputs[index], torch.cat([forward[0][:, :7], reverse[0][:, 7:]], 1))
        for actual, a, b in zip(tensors(result)[1:], forward[1:], reverse[1:], strict=True):
            assert_same(actual[:, index], torch.stack([a[0], b[1]]))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_aligned_final_state_is_whole_at_any_length(bidirectional):
    layer = CWTLSTM(3, 8, 2, bidirectional=bidirectional, periods=(1, 2, 3), align="end")
    assert all(layer(torch.randn(steps, 2, 3))[1][0].all() for steps in range(1, 9))


def test_an_aligned_layer_refuses_to_continue():
    layer, x = CWTLSTM(3, 7, align="end"), torch.randn(4, 2, 3)
    state = layer(x)[1]
    for options in (
        {"hx": state},
        {"hx": tuple(state)},
        {"hx": CWTLSTM(3, 7)(x)[1]},
        {"clock": 0},
        {"resets": torch.zeros(4, 2, dtype=torch.bool)},
    ):
        with pytest.raises(ValueError, match="whole sequences"):
            layer(x, **options)


@pytest.mark.parametrize(
    ("resets", "error"),
    [(RESETS.float(), TypeError), (RESETS.tolist(), TypeError), (RESETS.T, RuntimeError)],
)
def test_bad_resets_are_refused(resets, error):
    with pytest.raises(error, match="resets"):
        ClockworkRNN(3, 7)(torch.zeros(9, 4, 3), resets=resets)


def test_resets_that_were_packed_otherwise_are_refused():
    rows = pack_sequence([torch.zeros(3, 3), torch.zeros(2, 3)], False)
    resets = pack_sequence([torch.zeros(2).bool(), torch.zeros(3).bool()], False)
    with pytest.raises(RuntimeError, match="same order"):
        CWTLSTM(3, 7)(rows, resets=resets)


def test_the_advice_is_never_to_zero_the_clock_and_names_the_layer_without_one():
    h = torch.ones(1, 2, 7)
    with pytest.raises(ValueError, match=r"cwt_ext\.LSTM") as error:
        CWTLSTM(3, 7)(torch.zeros(1, 2, 3), (h, h))
    assert "clock=0" not in str(error.value)


def test_resets_under_vmap_and_a_second_derivative(build, randn):
    layer, x = build(), randn(9, 4, 3, requires_grad=True)
    by_row = torch.func.vmap(lambda x, resets: layer(x, resets=resets)[0], in_dims=1, out_dims=1)
    assert_same(by_row(x, RESETS), layer(x, resets=RESETS)[0])
    second = []
    for output in (by_row(x, RESETS), layer(x, resets=RESETS)[0]):
        (first,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        second.append(torch.autograd.grad(first.square().sum(), layer.weight_hh_l0))
    assert_same(*second)


@pytest.mark.slow
def test_one_graph_serves_all_resets_and_clocks(randn, device):
    torch.compiler.reset()
    layer = CWTLSTM(3, 7, periods=(1, 3), dtype=torch.float64, device=device)
    x = randn(9, 4, 3, requires_grad=True)
    state = layer(x, resets=RESETS)[1].detach()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    exported = torch.export.export(layer, (x, state), {"resets": RESETS}).module()
    for resets in (RESETS, RESETS.flip(0)):
        results = [run(x, state, resets=resets) for run in (layer, compiled, exported)]
        grads = [torch.autograd.grad(loss_of(result), x) for result in results]
        for result, grad in zip(results[1:], grads[1:], strict=True):
            assert_same([*tensors(result), *grad], [*tensors(results[0]), *grads[0]])
            assert torch.equal(result[1].clock, results[0][1].clock)


@pytest.mark.slow
@pytest.mark.parametrize("bidirectional", [False, True])
def test_an_aligned_layer_exports_with_a_free_length(bidirectional, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from cwt_ext import export_onnx

    layer = CWTLSTM(3, 7, periods=(1, 3), bidirectional=bidirectional, align="end")
    example = torch.randn(5, 2, 3)
    module = torch.export.export(layer, (example,), dynamic_shapes=({0: Dim("steps")},)).module()
    export_onnx(layer, tmp_path / "layer.onnx", example)
    session = onnxruntime.InferenceSession(tmp_path / "layer.onnx")
    for x in (torch.randn(steps, 2, 3) for steps in (3, 4, 8)):
        expected = tensors(layer(x))
        torch.testing.assert_close(tensors(module(x)), expected)
        found = session.run(None, {"input": x.numpy()})
        torch.testing.assert_close([*map(torch.from_numpy, found)], expected)
