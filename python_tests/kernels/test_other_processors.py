"""The kernels on processors that the machine is not, under qemu-user. Run by `make portability`."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from kernel_checks import KINDS, TOLERANCE, assert_near, random_call, values_and_gradients

from cwt_ext import _cpu
from cwt_ext.backends import reference
from cwt_ext.backends.native import autograd

pytestmark = pytest.mark.portability

ROOT = Path(__file__).parents[2]
DTYPES = {torch.float32: 2, torch.float64: 3, torch.int64: 4}  # as in csrc/core/view.h


def test_the_package_runs_on_an_x86_without_avx():
    code = """
import sys
sys.modules["numpy"] = None  # its BLAS may have been told to assume the real processor
import torch
from kernel_checks import *
from cwt_ext.backends import reference
from cwt_ext.backends.native import autograd, cpu
for kind in ("tiny", "small", "wide"):
    call = random_call(kind, 2)
    expected = values_and_gradients(reference.run, call, torch.float64)
    for dtype, tolerance in TOLERANCE.items():
        assert_near(values_and_gradients(autograd.run, call, dtype), expected, tolerance)
print(cpu.instruction_set())
"""
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", code]
    assert subprocess.check_output(command, cwd=ROOT / "python_tests/kernels") == b"baseline\n"


@pytest.fixture(scope="module")
def aarch64_driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("aarch64") / "driver"
    sources = [Path(__file__).with_name("driver.cpp"), *(ROOT / "csrc/cpu").glob("**/*.cpp")]
    flags = "-std=c++20", "-O3", "-ffp-contract=fast", "-DCWT_ISA=baseline", "-static", "-w"
    subprocess.check_call(
        ["aarch64-linux-gnu-g++", *flags, f"-I{ROOT}/csrc", *sources, "-o", program]
    )
    return program


def run_in(driver, *arguments):
    """Stand in for a function of `_cpu`: send its tensors through a file, and copy them back."""
    tensors, memory = {}, bytearray()

    def words(value):
        if isinstance(value, torch.Tensor):
            dense = value.detach().contiguous()
            tensors[len(memory)] = value
            yield from (
                1,
                len(memory),
                DTYPES[dense.dtype],
                dense.dim(),
                *dense.shape,
                *dense.stride(),
            )
            memory.extend(dense.numpy().tobytes() + bytes(64 - dense.nbytes % 64))
        elif isinstance(value, list | tuple):
            yield len(value)
            for item in value:
                yield from words(item)
        else:
            yield value if isinstance(value, str) else int(value or 0)

    text = " ".join(str(word) for argument in arguments for word in words(argument))
    file = driver.with_name("tensors")
    file.write_bytes(memory)
    subprocess.run(["qemu-aarch64", driver, file], input=text, text=True, check=True)
    memory = bytearray(file.read_bytes())
    for start, tensor in tensors.items():
        if tensor.numel():
            flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
            tensor.data.copy_(flat.view(tensor.shape))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "wide and long"])
def test_the_kernels_match_the_reference_on_aarch64(aarch64_driver, monkeypatch, kind, seed):
    call = random_call(kind, seed)
    config = call.config.cell, call.config.periods, call.config.group_sizes, call.config.hold
    for name in ("forward", "backward"):
        run = partial(run_in, aarch64_driver, name, *config)
        monkeypatch.setattr(_cpu, name, lambda _, *arguments, run=run: run(*arguments))
    expected = values_and_gradients(reference.run, call, torch.float64)
    for dtype, tolerance in TOLERANCE.items():
        assert_near(values_and_gradients(autograd.run, call, dtype), expected, tolerance)
