import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from layer_helpers import (
    VARIANTS,
    assert_same,
    loss_of,
    on_reference,
    random_state,
    tensors,
    with_gradients,
)
from torch import func
from torch.autograd import forward_ad
from torch.utils import checkpoint

from cwt_ext import CWTLSTM
from cwt_ext.backends.native import cpu


@pytest.fixture
def without_cudnn():
    """cuDNN has no second derivative, so the stock backend has none with it."""
    with torch.backends.cudnn.flags(enabled=False):
        yield


@pytest.mark.parametrize("variant", ["reset", "hold", "tanh"])
def test_first_and_second_derivatives_match_finite_differences(
    build, randn, variant, without_cudnn
):
    layer = build(**VARIANTS[variant], input_size=2, hidden_size=3)
    names = [name for name, _ in layer.named_parameters()]
    parts = random_state(layer, 2)[1]

    def run(x, *rest):
        weights = dict(zip(names, rest[len(parts) :], strict=True))
        state = rest[:2] if len(parts) == 2 else rest[0]
        return tuple(tensors(func.functional_call(layer, weights, (x, state), {"clock": 1})))

    inputs = (randn(4, 2, 2, requires_grad=True), *parts, *layer.parameters())
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_a_gradient_penalty_through_chunks_and_tied_weights(build, randn, without_cudnn):
    layer, x = build(), randn(6, 2, 3, requires_grad=True)
    layer.bias_hh_l0 = layer.bias_ih_l0

    def penalty_gradients(module):
        loss = loss_of(module(x[3:], module(x[:3])[1]))
        grads = torch.autograd.grad(loss, [x, *module.parameters()], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), module.parameters())

    assert_same(penalty_gradients(layer), penalty_gradients(on_reference(layer)))


@pytest.mark.parametrize("part", ["output", "h", "c"])
def test_backward_from_one_result_twice_in_eval_mode(build, randn, part):
    layer, x = build(num_layers=2).eval(), randn(6, 2, 3)
    twin, index = on_reference(layer), ["output", "h", "c"].index(part)
    expected = torch.autograd.grad(tensors(twin(x))[index].square().sum(), twin.parameters())
    loss = tensors(layer(x))[index].square().sum()
    first, second = (
        torch.autograd.grad(loss, layer.parameters(), retain_graph=True) for _ in range(2)
    )
    assert_same(first, expected)
    assert_same(second, expected)


@pytest.mark.parametrize("live", ["x", "h0", "c0", "weight_hh_l0", "bias_ih_l0"])
def test_one_live_tensor_among_frozen_ones(build, randn, live):
    layer, x = build(), randn(6, 2, 3, requires_grad=True)
    state, _ = random_state(layer, 2)
    named = {"x": x, "h0": state[0], "c0": state[1], **dict(layer.named_parameters())}
    expected = with_gradients(layer(x, state), named[live])[-1]
    for name, tensor in named.items():
        tensor.requires_grad_(name == live)
    loss_of(layer(x, state)).backward()
    assert [name for name, tensor in named.items() if tensor.grad is not None] == [live]
    assert_same(named[live].grad, expected)


@pytest.mark.parametrize("dormant", ["reset", "hold"])
@pytest.mark.parametrize("periods", [(1, 9), (8, 9)])
def test_a_group_that_never_fires_gets_zeros_not_none(build, randn, periods, dormant):
    layer = build(periods=periods, dormant=dormant)
    layer(randn(4, 2, 3))[1][1].sum().backward()
    for parameter in layer.parameters():
        by_unit = parameter.grad.unflatten(0, (4, 7))
        assert not by_unit[:, 4:].any()
        assert by_unit[:, :4].any() == (periods[0] == 1)


def test_upstream_gradients_without_dense_memory():
    layer, x = CWTLSTM(3, 7, backend="native"), torch.randn(5, 2, 3)
    assert not torch.autograd.grad(layer(x)[0].sgn().sum(), layer.weight_hh_l0)[0].any()
    index = torch.full((1, 2, 7), 3)
    losses = (layer(x)[0].gather(0, index, sparse_grad=sparse).sum() for sparse in (True, False))
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.parameters()) for loss in losses))


def recompute_everything():
    return checkpoint.create_selective_checkpoint_contexts([])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": recompute_everything},
    ],
)
def test_activation_checkpointing_with_dropout(build, randn, options):
    layer, x = build(num_layers=2, dropout=0.5), randn(5, 2, 3, requires_grad=True)

    def gradients(wrap):
        torch.manual_seed(1)
        x.grad = None
        layer.zero_grad()
        wrap(lambda x: layer(x)[0])(x).square().sum().backward()
        return [x.grad, *(parameter.grad for parameter in layer.parameters())]

    checkpointed = gradients(lambda run: partial(checkpoint.checkpoint, run, **options))
    assert_same(checkpointed, gradients(lambda run: run))


def test_dropout_acts_between_layers_from_torchs_generator(build, randn):
    layer, x = build(num_layers=2, dropout=0.5), randn(5, 2, 3)
    lower, upper = build(), build(input_size=7)
    for index, single in enumerate((lower, upper)):
        single.load_state_dict(
            dict(zip(single.state_dict(), layer.all_weights[index], strict=True))
        )
    torch.manual_seed(1)
    actual = layer(x)[0]
    torch.manual_seed(1)
    assert_same(actual, upper(torch.nn.functional.dropout(lower(x)[0], 0.5))[0])
    assert_same(layer.eval()(x)[0], upper(lower(x)[0])[0])


@pytest.mark.parametrize("dropout", [0.1, 0.7, 1])
def test_dropout_draws_the_masks_of_nn_lstm(dropout):
    theirs = torch.nn.LSTM(3, 7, 3, dropout=dropout, bidirectional=True)
    ours = CWTLSTM(3, 7, 3, dropout=dropout, bidirectional=True, periods=(1,))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(20, 5, 3)

    def results(layer):
        torch.manual_seed(1)
        output = layer(x)[0]
        return output, torch.autograd.grad(output.sum(), [*layer.parameters()]), torch.rand(1)

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-4, atol=1e-5)


def test_editing_the_input_before_backward_is_an_error_on_the_kernels():
    x = torch.randn(5, 2, 3)
    output, _ = CWTLSTM(3, 7, backend="native")(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_per_sample_gradients(build, randn):
    layer, rows = build(), randn(4, 5, 3)

    def loss(weights, row):
        return loss_of(func.functional_call(layer, weights, row))

    weights = dict(layer.named_parameters())
    actual = func.vmap(func.grad(loss), in_dims=(None, 0))(weights, rows)
    for index, row in enumerate(rows):
        expected = torch.autograd.grad(loss(weights, row), layer.parameters())
        assert_same([grad[index] for grad in actual.values()], expected)


def test_vmap_carries_the_state_and_its_clock(build, randn):
    layer, rows = build(batch_first=True), randn(4, 6, 3)
    _, state = func.vmap(layer)(rows[:, :3])
    assert_same(func.vmap(layer)(rows[:, 3:], state)[0], layer(rows)[0][:, 3:])
    with pytest.raises(ValueError, match="clock="):
        func.vmap(layer)(rows[:, 3:4], tuple(state))
    with pytest.raises(ValueError, match="middle of a cycle"):
        func.vmap(lambda row: layer(row[3:], tuple(layer(row[:3])[1])))(rows)
    with pytest.raises(ValueError, match="one clock"):
        func.vmap(lambda row, clock: layer(row, clock=clock))(rows, torch.arange(4))


def test_every_way_to_a_jacobian_agrees(build, randn, without_cudnn):
    layer, x, direction = build(), randn(4, 3), randn(4, 3)

    def run(x):
        return layer(x)[0][-1]

    jacobian = torch.autograd.functional.jacobian(run, x)
    assert_same(func.jacrev(run)(x), jacobian)
    assert_same(func.jacfwd(run)(x), jacobian)
    assert_same(torch.autograd.functional.jacobian(run, x, vectorize=True), jacobian)
    output = run(x.requires_grad_())
    basis = torch.eye(7).to(x)
    assert_same(func.vmap(lambda row: torch.autograd.grad(output, x, row)[0])(basis), jacobian)

    product = (jacobian * direction).sum((1, 2))
    assert_same(func.jvp(run, (x,), (direction,))[1], product)
    with torch.no_grad(), forward_ad.dual_level():
        assert_same(forward_ad.unpack_dual(run(forward_ad.make_dual(x, direction)))[1], product)


@pytest.mark.parametrize("wrap", ["plain", "checkpointed", "offloaded"])
@pytest.mark.parametrize("variant", ["reset", "tanh"])
def test_the_kernels_results_can_be_edited_in_place(device, randn, variant, wrap):
    options = dict(VARIANTS[variant])
    layer = options.pop("kind")(3, 7, **options, device=device, dtype=torch.float64)
    x = randn(6, 2, 3)

    def loss(edit):
        return sum(edit(part, 3).square().sum() for part in tensors(layer(x)))

    with torch.autograd.graph.save_on_cpu() if wrap == "offloaded" else nullcontext():
        checkpointed = partial(checkpoint.checkpoint, loss, use_reentrant=False)
        edited = (checkpointed if wrap == "checkpointed" else loss)(torch.Tensor.mul_)
    assert_same(*(torch.autograd.grad(v, layer.parameters()) for v in (edited, loss(torch.mul))))


def test_backward_repeats_no_forward_pass_and_keeps_no_output(monkeypatch):
    output = CWTLSTM(3, 7)(torch.randn(6, 2, 3))[0]
    loss, memory = output.sum(), weakref.ref(output.untyped_storage())
    del output
    monkeypatch.setattr(cpu, "forward", None)
    loss.backward()
    assert memory() is None


def test_a_tensor_that_outlived_a_transform_keeps_its_gradient(build, randn):
    layer, x, escaped = build(), randn(5, 2, 3, requires_grad=True), []
    func.grad(lambda x: escaped.append(2 * x) or x.sum())(x)
    assert_same(with_gradients(layer(escaped[0]), x), with_gradients(layer(2 * x), x))
