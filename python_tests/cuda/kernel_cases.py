"""Calls that reach each path of the CUDA kernels, and their comparison with the reference."""

import random
from dataclasses import dataclass

import torch
from emulator import poisoned_memory

from cwt_ext.backends import reference
from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import Call, GradOutputs, LayerConfig, NeedsInputGrad

# Half precision and TF32 round each product's operands, by half of the last place at worst.
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
EVERYTHING = NeedsInputGrad(True, True, True)


@dataclass(frozen=True)
class Case:
    periods: tuple
    sizes: tuple
    cell: str = "lstm"
    hold: bool = False
    bias: bool = True
    directions: int = 1
    steps: int = 5
    batch: int = 3
    lengths: tuple | None = None  # of packed rows, longest first
    inputs: int = 3
    state: bool = True
    clock: int = 0
    dtype: torch.dtype = torch.float32
    cublas: bool = False  # for every product, however small
    scratch: int = 2**25  # bytes that inference may take; with few, it runs in windows
    mma: bool = False
    tf32: bool = False
    needs: NeedsInputGrad = EVERYTHING
    grad_outputs: tuple = (True, True, True)

    @property
    def kernels(self):
        threshold = 0 if self.cublas else cuda.MIN_CUBLAS_PRODUCT
        return cuda.CudaKernels(self.mma, self.tf32, threshold, cuda.MIN_SCRATCH_BYTES)

    @property
    def tolerance(self):
        rounded = self.tf32 and self.dtype == torch.float32
        return TOLERANCES[torch.float16 if rounded else self.dtype]

    @property
    def config(self):
        return LayerConfig(
            self.cell, self.periods, self.sizes, self.hold, self.bias, self.directions
        )

    def call(self, device="cpu"):
        hidden, lstm = sum(self.sizes), self.cell == "lstm"
        rows = {"lstm": 4, "gru": 3}.get(self.cell, 1) * hidden
        shapes = [(rows, self.inputs), (rows, hidden), *[(rows,), (rows,)] * self.bias]
        weights = [torch.randn(shape) / (hidden + 1) ** 0.5 for shape in shapes * self.directions]
        batch, batch_sizes, shape = self.batch, None, (self.steps, self.batch)
        if self.lengths:
            batch, shape = len(self.lengths), (sum(self.lengths),)
            batch_sizes = (torch.arange(self.lengths[0])[:, None] < torch.tensor(self.lengths)).sum(
                1
            )
        h0, c0 = (
            strided((self.directions, batch, hidden), self.dtype, device) if given else None
            for given in (self.state, self.state and lstm)
        )
        input = strided((*shape, self.inputs), self.dtype, device)
        weights = [weight.to(device, self.dtype) for weight in weights]
        return Call(self.config, input, batch_sizes, h0, c0, weights, self.clock)


def strided(shape, dtype, device):
    """A random tensor with its dimensions reversed in memory, at an odd address."""
    storage = torch.randn(*reversed(shape), 2).to(device, dtype)
    return storage[..., 1].permute(*reversed(range(len(shape))))


def on_cpu_in_double(call):
    def convert(tensor):
        return None if tensor is None else tensor.detach().cpu().double().requires_grad_()

    input, h0, c0, *weights = map(convert, (call.input, call.h0, call.c0, *call.weights))
    return call._replace(input=input, h0=h0, c0=c0, weights=weights)


def both_passes(case, call):
    """Return the kernels' result, the random gradients given to it, and the call's gradients."""
    with poisoned_memory():
        result, reserve = case.kernels.forward(call, True)
        saved = reserve.clone()
        grad_outputs = GradOutputs(
            *(
                strided(part.shape, part.dtype, part.device) if given and part is not None else None
                for part, given in zip(result, case.grad_outputs, strict=True)
            )
        )
        gradients = case.kernels.backward(call, reserve, grad_outputs, case.needs)
    assert torch.equal(reserve, saved), "the reserve was changed, or not wholly written"
    return result, grad_outputs, gradients


def check(case, device="cpu"):
    call = case.call(device)
    result, grad_outputs, gradients = both_passes(case, call)

    exact = on_cpu_in_double(call)
    expected = reference.run(exact)
    pairs = zip(expected, grad_outputs, strict=True)
    loss = 0 * expected.output.sum() + sum((e * u.cpu()).sum() for e, u in pairs if u is not None)
    loss.backward()

    found = dict(zip(result._fields, zip(result, expected, strict=True), strict=True))
    with poisoned_memory():
        inferred, _ = case.kernels._replace(min_scratch_bytes=case.scratch).forward(call, False)
    for name, ours, theirs in zip(result._fields, inferred, expected, strict=True):
        found[f"inferred {name}"] = ours, theirs
    if case.needs.input:
        found["d_input"] = gradients.input, exact.input.grad
    for name in ("h0", "c0"):
        if case.needs.state and getattr(call, name) is not None:
            found[f"d_{name}"] = getattr(gradients, name), getattr(exact, name).grad
    if case.needs.weights:
        for index, (ours, weight) in enumerate(zip(gradients.weights, exact.weights, strict=True)):
            found[f"d_weights[{index}]"] = ours, weight.grad
    for name, (ours, theirs) in found.items():
        if ours is None:
            assert theirs is None, name
            continue
        theirs = torch.zeros(ours.shape) if theirs is None else theirs.detach()
        assert ours.shape == theirs.shape and ours.dtype == case.dtype and ours.is_contiguous()
        error = (ours.cpu().double() - theirs).norm()
        # The floor is the smallest step of the dtype, for gradients that all but vanish.
        floor = torch.finfo(case.dtype).tiny * torch.finfo(case.dtype).eps * ours.numel()
        rounded = case.tolerance > 1e-4  # and then a lone value that cancels is no guide
        limit = case.tolerance * (theirs.norm() + 0.1 * rounded) + floor
        assert error <= limit, f"{name} is off by {error / limit:.2g} tolerances in {case}"


def random_case(seed):
    pick = random.Random(seed)
    groups = pick.randint(1, 4)
    steps, batch = pick.randint(1, 9), pick.randint(1, 5)
    lengths = sorted((pick.randint(1, steps) for _ in range(batch)), reverse=True)
    cell = pick.choice(["lstm", "lstm", "lstm", "gru", "tanh", "relu"])
    periods = [1] if cell == "gru" else [1, 1, 2, 2, 3, 4, 5, 6, 11]
    return Case(
        periods=tuple(pick.choice(periods) for _ in range(groups)),
        sizes=tuple(pick.randint(1, 9) for _ in range(groups)),
        cell=cell,
        hold=pick.random() < 0.5,
        bias=pick.random() < 0.7,
        directions=pick.randint(1, 2),
        steps=steps,
        batch=batch,
        lengths=tuple(lengths) if pick.random() < 0.4 else None,
        inputs=pick.choice([1, 2, 5, 19]),
        state=pick.random() < 0.6,
        clock=pick.choice([0, 0, 1, 2, 3, 59, 2**40 + 1]),
        dtype=pick.choice([torch.float64, *TOLERANCES]),
        cublas=pick.random() < 0.6,
        needs=NeedsInputGrad(*(pick.random() < 0.75 for _ in range(3))),
        grad_outputs=tuple(pick.random() < 0.75 for _ in range(3)),
        scratch=pick.choice([0, 500, 2000, 2**25]),
        mma=pick.random() < 0.6,
        tf32=pick.random() < 0.5,
    )


# Named for the path that each takes with an H100's shared memory. Two rows share a block once
# the batch outgrows the device, which the emulated one's two multiprocessors make early.
AWKWARD = {
    "one_unit": Case((1,), (1,), steps=1, batch=1, inputs=1),
    "default_layer": Case((1, 2, 1), (6, 5, 5), state=False),
    "nested_periods": Case((1, 2, 4, 8), (3, 4, 5, 2), steps=9, clock=7, directions=2),
    "coprime_periods": Case((3, 2, 5), (2, 3, 4), steps=11, lengths=(11, 7, 6, 1), directions=2),
    "held_packed": Case((2, 1, 3), (5, 3, 2), hold=True, lengths=(7, 4, 2), directions=2),
    "never_fires": Case((2**62, 50), (2, 3), hold=True, clock=2**62 - 2**20),
    "empty_batch": Case((1, 2), (3, 2), batch=0),
    "four_slots_full": Case((1,), (64,), steps=3, batch=1, cublas=True),
    "four_slots_two_rows": Case((1,), (61,), lengths=(3, 2, 2, 1, 1), cublas=True),
    "eight_slots": Case((1,), (67,), steps=3, batch=1, cublas=True),
    "eight_slots_two_rows": Case((1,), (75,), lengths=(3, 1, 1), cublas=True),
    "twelve_slots": Case((1,), (90,), steps=3, batch=1, cublas=True),
    "shared_weights_two_rows": Case((1,), (128,), steps=3, cublas=True),
    "one_unit_left_over": Case((1,), (129,), steps=3, batch=1, cublas=True),
    "streamed_weights": Case((1,), (171,), steps=3, batch=1, cublas=True),
    "widest_loop": Case((1,), (256,), steps=2, batch=1, cublas=True),
    "wide_double": Case((1,), (131,), steps=3, batch=1, dtype=torch.float64, cublas=True),
    "wide_tanh": Case((2,), (255,), cell="tanh", hold=True, batch=1, cublas=True),
    "stepwise": Case((1, 2), (257, 3), lengths=(3, 2, 1), directions=2, cublas=True),
    "stepwise_held": Case((2,), (257,), cell="relu", hold=True, lengths=(4, 1), inputs=1),
    "gru": Case((1,), (67,), "gru", lengths=(4, 3, 1), directions=2, scratch=0),
    "stepwise_gru": Case((1,), (257,), "gru", steps=3, batch=2, cublas=True),
    "split_products": Case((2,), (17,), steps=4, batch=67, inputs=66),
    "many_tracks": Case((2, 4, 6, 8, 10), (1,) * 5, steps=10, batch=1, directions=2),
    "long_tables": Case((2, 3), (2, 1), lengths=(500, 3), cublas=True),
    "skipped_columns": Case(
        (1, 2, 4, 3), (3, 9, 2, 4), lengths=(13, 13, 6, 5), directions=2, cublas=True
    ),
    "windows": Case((1, 2, 3), (4, 3, 2), lengths=(9, 8, 3), directions=2, scratch=1500),
    "float16": Case((1, 2, 1), (3, 4, 2), dtype=torch.float16, cublas=True),
    "bfloat16": Case((1, 3), (5, 4), hold=True, dtype=torch.bfloat16, cublas=True),
}

HALF, BFLOAT = {"dtype": torch.float16}, {"dtype": torch.bfloat16}
TF32 = {"tf32": True}


def on_tensor_cores(units, precision, **options):
    return Case((1,), (units,), mma=True, cublas=True, **{"steps": 3, **precision, **options})


MMA = {
    "one_unit": on_tensor_cores(1, HALF, batch=1),
    "default_layer": Case((1, 2, 1), (15, 14, 14), mma=True, batch=9, state=False, **TF32),
    "held_packed": Case(
        (2, 1),
        (9, 33),
        hold=True,
        lengths=(6, 6, 5, 4, 4, 3, 2, 1, 1),
        directions=2,
        mma=True,
        **HALF,
    ),
    "full_block": on_tensor_cores(128, BFLOAT, batch=8),
    "shared_weights": on_tensor_cores(127, TF32),
    "cluster_of_three": on_tensor_cores(129, HALF, lengths=(3, 2, 2), directions=2),
    "two_clusters": on_tensor_cores(171, BFLOAT, batch=9, steps=2),
    "narrow_blocks": on_tensor_cores(257, TF32, lengths=(4, 3, 1)),
    "widest_tf32_cluster": on_tensor_cores(512, TF32, steps=2),
    "second_round": on_tensor_cores(300, HALF, steps=2),
    "widest_cluster": on_tensor_cores(512, HALF, steps=2, batch=2),
    "gru": on_tensor_cores(40, TF32, cell="gru", lengths=(3, 3, 1), directions=2),
    "gru_cluster": on_tensor_cores(150, HALF, cell="gru", steps=5),
}

# For a real GPU: enough rows that they share blocks there too, and products for cuBLAS.
CROWDED = {
    f"crowded_{units}": Case((1, 2), (units, 9), steps=4, batch=batch, directions=2)
    for units, batch in ((13, 1501), (61, 301), (75, 151), (128, 301))
}
