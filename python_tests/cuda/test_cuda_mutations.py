"""The emulation notices the faults that it is there to find."""

import re

import pytest
import torch
from emulator import ROOT
from kernel_cases import HALF, MMA, TF32, Case, check, on_tensor_cores

BARRIERS = [
    f"{source.name}:{number}"
    for source in sorted((ROOT / "csrc/cuda").glob("*.cu*"))
    for number, line in enumerate(source.read_text().splitlines(), 1)
    if re.search(r"__(syncthreads|syncwarp|cluster_barrier_\w+)\(\);", line)
]
CASES = {
    "mma_loop.cu": [on_tensor_cores(40, HALF), on_tensor_cores(257, TF32)],
    "mailbox.cuh": [on_tensor_cores(129, HALF)],
    "recurrence.cuh": [Case((1,), (40,), steps=3, batch=1, cublas=True)],
    "product.cuh": [Case((2,), (20,), steps=4, batch=2)],
}


def fails(cases, gpu, orders):
    try:
        for gpu.seed in range(orders):
            for case in cases:
                torch.manual_seed(0)
                check(case)
    except (AssertionError, RuntimeError):
        return True
    return False


def test_every_file_with_a_barrier_has_cases_that_pass(emulated_gpu):
    assert {barrier.split(":")[0] for barrier in BARRIERS} == CASES.keys()
    assert not fails([case for cases in CASES.values() for case in cases], emulated_gpu, 2)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_a_barrier_fails(barrier, emulated_gpu):
    emulated_gpu.no_barrier = barrier.encode()
    assert fails(CASES[barrier.split(":")[0]], emulated_gpu, 8)


@pytest.mark.parametrize("precision", [HALF, TF32], ids=["float16", "tf32"])
@pytest.mark.parametrize("operand", "ABC")
def test_transposing_a_fragment_fails(operand, precision, emulated_gpu):
    emulated_gpu.transposed = operand.encode()
    with pytest.raises(AssertionError, match="is off by"):
        check(on_tensor_cores(40, precision))


@pytest.mark.slow
@pytest.mark.parametrize("name", MMA)
def test_the_loop_on_tensor_cores_passes_in_other_orders(name, emulated_gpu):
    assert not fails([MMA[name]], emulated_gpu, 4)
