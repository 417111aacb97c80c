"""The kernels on processors that the machine is not. Run by `make portability`.

qemu-user runs Arm's instructions and an old x86's. It has no AVX-512, so those builds get their
intrinsics from emulation/.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from kernel_checks import (
    FROZEN_TOLERANCE,
    KINDS,
    TOLERANCE,
    assert_bfloat16_is_near,
    assert_near,
    frozen_results,
    loss_after_training,
    random_call,
    values_and_gradients,
)

from cwt_ext import CWTLSTM, _cpu
from cwt_ext.backends import reference
from cwt_ext.backends.native import autograd

pytestmark = pytest.mark.portability

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
DTYPES = {torch.bfloat16: 1, torch.float32: 2, torch.float64: 3, torch.int64: 4}  # as in view.h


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


def compile_driver(compiler, folder, flags, kernels):
    """`kernels` has the flags of each build of the vectorised source."""
    command = [compiler, "-std=c++20", "-ffp-contract=fast", "-w", f"-I{ROOT}/csrc", *flags]
    objects = [folder / f"{name}.o" for name in kernels]
    for target, (name, own) in zip(objects, kernels.items(), strict=True):
        source = ROOT / "csrc/cpu/simd/kernels.cpp"
        subprocess.check_call([*command, *own, f"-DCWT_ISA={name}", "-c", source, "-o", target])
    sources = [HERE / "driver.cpp", *(ROOT / "csrc/cpu").glob("*.cpp")]
    subprocess.check_call([*command, *sources, *objects, "-o", folder / "driver"])
    return folder / "driver"


@pytest.fixture(scope="module")
def aarch64_driver(tmp_path_factory):
    kernels = {"baseline": [], "neon_bf16": ["-march=armv8.2-a+dotprod+bf16"]}
    folder = tmp_path_factory.mktemp("aarch64")
    return compile_driver("aarch64-linux-gnu-g++", folder, ["-O2", "-static"], kernels)


@pytest.fixture(scope="module")
def avx512_driver(tmp_path_factory):
    def emulated(*features):
        return [f"-I{HERE}/emulation", *(f"-D__{feature}__" for feature in features)]

    kernels = {
        "avx512": emulated("AVX2", "AVX512F"),
        "avx512_bf16": emulated("AVX2", "AVX512F", "AVX512VNNI", "AVX512BF16"),
    }
    # The dispatcher finds a processor that has everything, and a build under every name.
    pretence = ["-D__builtin_cpu_supports(x)=true", "-D__builtin_cpu_is(x)=true"]
    aliases = ["-Davx2=avx512", "-Dbaseline=avx512"]
    flags = ["-O1", "-fopenmp", "-Wl,--no-as-needed", *pretence, *aliases]
    return compile_driver("g++", tmp_path_factory.mktemp("avx512"), flags, kernels)


@pytest.fixture(
    scope="module", params=["baseline", "neon_bf16", "avx512", "avx512_bf16", "avx512_zen5"]
)
def driver(request):
    """The command that runs a build, and its instruction set."""
    if cpu := {"baseline": "cortex-a72", "neon_bf16": "max"}.get(request.param):
        program = request.getfixturevalue("aarch64_driver")
        return ["qemu-aarch64", "-cpu", cpu, program], request.param
    return [request.getfixturevalue("avx512_driver")], request.param


def run_in(command, instruction_set, *arguments):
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
            memory.extend(
                dense.flatten().view(torch.uint8).numpy().tobytes() + bytes(64 - dense.nbytes % 64)
            )
        elif isinstance(value, list | tuple):
            yield len(value)
            for item in value:
                yield from words(item)
        else:
            yield value if isinstance(value, str) else int(value or 0)

    text = " ".join(str(word) for argument in arguments for word in words(argument))
    file = command[-1].with_name("tensors")
    file.write_bytes(memory)
    said = subprocess.check_output([*command, instruction_set, file], input=text, text=True)
    assert said == instruction_set
    memory = bytearray(file.read_bytes())
    for start, tensor in tensors.items():
        if tensor.numel():
            flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
            tensor.data.copy_(flat.view(tensor.shape))


def send_to(driver, config, threads, monkeypatch):
    for name in ("forward", "backward"):
        run = partial(run_in, *driver, name, *config[:4])
        monkeypatch.setattr(_cpu, name, lambda _, *arguments, run=run: run(*arguments))
    monkeypatch.setattr(_cpu, "PackedWeights", str)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


CASES = [(kind, seed) for kind in KINDS if kind != "wide and long" for seed in range(5)]
CASES += [("many units", 0), ("wide with many rows", 1)]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_every_precision_matches_the_reference(driver, monkeypatch, kind, seed):
    call = random_call(kind, seed)
    send_to(driver, call.config, 1 + seed % 3, monkeypatch)
    expected = values_and_gradients(reference.run, call, torch.float64)
    for dtype, tolerance in TOLERANCE.items():
        assert_near(values_and_gradients(autograd.run, call, dtype), expected, tolerance)
    assert_bfloat16_is_near(call, torch.bfloat16 if call.config.hold else torch.float32)
    for dtype, tolerance in FROZEN_TOLERANCE.items():
        actual = frozen_results(call, dtype)
        assert_near(actual, expected[: len(actual)], tolerance)


def test_training_with_bfloat16_products_reaches_float32s_loss(driver, monkeypatch):
    if driver[1] != "avx512_bf16":
        pytest.skip("one build with bfloat16 products is enough, and this is the quickest")

    exact = loss_after_training(autocast=False, steps=6)
    send_to(driver, CWTLSTM(48, 48, periods=(1,)).layer_config, 1, monkeypatch)
    mixed = loss_after_training(autocast=True, steps=6)
    print(f"float32 {exact:.4f}, bfloat16 {mixed:.4f}")
    assert exact < 0.2
    assert mixed < 1.1 * exact
