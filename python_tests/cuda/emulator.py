"""Builds csrc/cuda for the host, and puts it under the real Python glue."""

import ctypes
import hashlib
import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest import mock

import pybind11
import pytest
import torch

from cwt_ext.backends.native import cuda

ROOT = Path(__file__).parents[2]
HEADERS = Path(__file__).parent / "emulation"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = {
    "plain": ["-O1"],
    # Fibers switch stacks behind the sanitizer's back, so it watches only the heap.
    "address": [
        *("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
        "--param=asan-stack=0",
    ],
}
H100_SHARED_BYTES = 227 * 1024


class Gpu(ctypes.Structure):
    _fields_ = (
        ("processors", ctypes.c_int),
        ("shared_bytes", ctypes.c_int),
        ("architecture", ctypes.c_int),
        ("largest_cluster", ctypes.c_int),
        ("stream", ctypes.c_long),
        ("seed", ctypes.c_int),
        ("launches", ctypes.c_int),
        ("cublas_calls", ctypes.c_int),
        ("cublas_work", ctypes.c_long),
        ("failing_launch", ctypes.c_int),
        ("transposed", ctypes.c_char),
        ("no_barrier", ctypes.c_char * 64),
    )


@cache
def build(flavour):
    """Return the path of the module, compiling it unless these very sources have been."""
    if sys.platform != "linux":
        pytest.skip("the emulation is built with Linux's toolchain")
    kernels = sorted((ROOT / "csrc/cuda").glob("*.cu"))
    command = [
        *(COMPILER, "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-fno-strict-aliasing", "-w", *FLAGS[flavour], '-DCWT_CUDA_ARCHITECTURES="host"'),
        *(f"-I{path}" for path in (HEADERS, ROOT / "csrc", pybind11.get_include())),
        f"-I{sysconfig.get_path('include')}",
        *(f"-include{path}" for path in kernels),  # one translation unit compiles fastest
        str(ROOT / "csrc/python/cuda.cpp"),
    ]
    digest = hashlib.sha256(f"{command}{pybind11.__version__}".encode())
    bindings = "csrc/python/cuda.cpp", "csrc/python/view_caster.h"
    for pattern in ("csrc/cuda/*", "csrc/core/*", *bindings, "python_tests/cuda/emulation/*"):
        for source in sorted(ROOT.glob(pattern)):
            digest.update(source.read_bytes())
    target = ROOT / "build/emulation" / f"{flavour}-{digest.hexdigest()[:16]}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], check=True)
        partial.replace(target)
    return target


@cache
def load(flavour):
    spec = spec_from_file_location("_cuda", build(flavour))
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    library = ctypes.CDLL(str(build(flavour)))
    gemm = ctypes.cast(library.emulated_gemm, ctypes.c_void_p).value
    return module, Gpu.in_dll(library, "emulated_gpu"), gemm


@contextmanager
def emulated(
    flavour="plain", processors=2, shared_bytes=H100_SHARED_BYTES, architecture=90, cluster=16
):
    """Make `cwt_ext.backends.native.cuda` take CPU tensors. Yields the pretend `Gpu`."""
    module, gpu, gemm = load(flavour)
    Gpu.__init__(
        gpu, processors, shared_bytes, architecture, cluster, 0x5EA, 1, 0, 0, 0, 0, b"\0", b""
    )
    cached = ("_device", "_native", "_record_widths", "_methods")
    with (
        mock.patch.multiple(
            cuda,
            **{name: cache(getattr(cuda, name).__wrapped__) for name in cached},
            _module=lambda: module,
            _missing=lambda: None,
            _gemm=lambda: gemm,
            _current_stream=lambda index: 0x5EA,
            device_index=lambda device: -1,
        ),
        mock.patch.object(torch.cuda, "current_blas_handle", lambda: 0),
    ):
        yield gpu


@contextmanager
def poisoned_memory():
    """Fill every new tensor with NaN, so that reading or returning unwritten memory shows."""

    def poisoned(allocate):
        return lambda *arguments, **options: allocate(*arguments, **options).fill_(torch.nan)

    with (
        mock.patch.object(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", poisoned(torch.empty_like)),
    ):
        yield
