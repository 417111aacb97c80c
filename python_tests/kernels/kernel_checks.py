"""Random calls for the CPU kernels, and their comparison with another backend."""

import random

import torch

from cwt_ext import CWTLSTM
from cwt_ext.backends import reference
from cwt_ext.backends.autocast import converted
from cwt_ext.backends.native import autograd, cpu
from cwt_ext.backends.types import Call, LayerConfig

TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-11}
FROZEN_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-3, torch.int8: 2.5e-2}
PERIODS = [(1,), (1, 2, 1), (1, 2, 4, 8), (2, 3), (3, 1, 2, 5), (4,), (6, 1, 4, 1, 6), (1, 7, 300)]

# Largest (steps, batch, inputs, units in a group). Each kind makes the work divide differently:
# unpacked weights, one thread, several blocks of rows, units among threads, and many chunks.
KINDS = {
    "tiny": (3, 1, 40, 40),
    "small": (20, 7, 20, 20),
    "many rows": (30, 150, 24, 24),
    "wide": (14, 20, 100, 230),
    "wide and long": (70, 3, 150, 140),
    "long": (450, 2, 8, 12),
}
# Too much for many seeds: enough for weight gradients to gather their operands, and for bfloat16's
# forward products to be in integers.
SIZES = KINDS | {"many units": (12, 28, 60, 490), "wide with many rows": (120, 24, 70, 150)}

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def random_call(kind, seed):
    choose = random.Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    steps, batch, inputs, units = (
        choose.randint(1 if kind in ("tiny", "small") else (most + 1) // 2, most)
        for most in SIZES[kind]
    )
    periods = PERIODS[seed % len(PERIODS)]
    # With a single unit, a whole tensor can be one sum that happens to cancel.
    sizes = (max(units, 3), *(choose.randint(1, units) for _ in periods[1:]))
    cell = choose.choice(["lstm"] * 5 + ["tanh", "relu"])
    if seed % 5 == 4:
        cell, periods = "gru", (1,) * len(periods[:2])
        sizes = sizes[:2]
    hold, bias = choose.random() < 0.5, choose.random() < 0.8
    config = LayerConfig(cell, periods, sizes, hold, bias, choose.choice([1, 1, 2]))

    hidden, rows = sum(sizes), sum(sizes) * GATES[cell]
    shapes = [(rows, inputs), (rows, hidden), *[(rows,)] * (2 * bias)] * config.directions
    weights = [(torch.rand(shape) * 2 - 1) / hidden**0.5 for shape in shapes]
    input, batch_sizes = torch.randn(steps, batch, inputs), None
    if choose.random() < 0.35:
        lengths = sorted((choose.randint(1, steps) for _ in range(batch)), reverse=True)
        input, batch_sizes, *_ = torch.nn.utils.rnn.pack_padded_sequence(input, lengths)
    h0, c0 = torch.randn(2, config.directions, batch, hidden)
    if choose.random() < 0.5:
        h0 = c0 = None
    c0 = c0 if cell == "lstm" else None
    return Call(config, input, batch_sizes, h0, c0, weights, choose.choice([0, 0, 5, 2**40 + 3]))


def with_leaves(call, dtype):
    def leaf(tensor):
        return None if tensor is None else tensor.to(dtype, copy=True).requires_grad_()

    input, h0, c0, *weights = map(leaf, (call.input, call.h0, call.c0, *call.weights))
    leaves = [tensor for tensor in (input, h0, c0, *weights) if tensor is not None]
    return call._replace(input=input, h0=h0, c0=c0, weights=weights), leaves


def values_and_gradients(run, call, dtype):
    call, leaves = with_leaves(call, dtype)
    results = [result for result in run(call) if result is not None]
    generator = torch.Generator().manual_seed(1)
    grad_outputs = [torch.randn(result.shape, generator=generator).to(dtype) for result in results]
    return [*map(torch.detach, results), *torch.autograd.grad(results, leaves, grad_outputs)]


def assert_near(actual, expected, tolerance):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = (ours.double() - theirs).norm()
        assert error <= tolerance * theirs.norm(), f"tensor {index}: {error / theirs.norm():.1e}"


def assert_bfloat16_is_near(call, weights_dtype, tolerance=2e-2):
    """A bfloat16 input, beside a state and weights in `weights_dtype`, forward and backward."""

    def rounded(run, dtype, others):
        def run_rounded(call):
            call = converted(converted(call, torch.bfloat16), others)
            result = run(call._replace(input=call.input.to(dtype)))
            assert result.output.dtype == dtype
            return [part if part is None else part.double() for part in result]

        return values_and_gradients(run_rounded, call, torch.float64)

    expected = rounded(reference.run, torch.float64, torch.float64)
    actual = rounded(autograd.run, torch.bfloat16, weights_dtype)
    # Rounding moves a few of a ReLU's units across zero, which changes their gradients outright.
    count = 2 if call.config.cell == "relu" else None
    assert_near(actual[:count], expected[:count], tolerance)


def loss_after_training(autocast, steps):
    """On recalling a value from two steps before, with a layer that is wide enough to narrow."""
    torch.manual_seed(0)
    layer, head = CWTLSTM(48, 48, periods=(1,)), torch.nn.Linear(48, 1)
    optimiser, losses = torch.optim.Adam([*layer.parameters(), *head.parameters()], 0.02), []
    for input in torch.randn(120, steps, 16, 48):
        with torch.autocast("cpu", enabled=autocast):
            output = layer(input)[0]
        losses.append((head(output.float())[2:, :, 0] - input[:-2, :, 0]).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    return torch.stack(losses[-20:]).mean().item()


def frozen_results(call, dtype, packed=None):
    config, *arguments = call
    results = cpu.passes_of(config, 1).forward(
        *arguments, None, packed or cpu.packed_weights(dtype)
    )
    return [result for result in results if result is not None]


def exact_results(call):
    return [part for part in reference.run(converted(call, torch.float64)) if part is not None]
