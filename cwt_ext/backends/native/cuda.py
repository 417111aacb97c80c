"""The CUDA kernels: lend them torch's memory, stream and cuBLAS. Satisfies `Kernels`.

Importing this module never fails and never touches the driver.
"""

from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.native.buffers import (
    arguments,
    empty_gradients,
    empty_result,
    weighted_firings,
)
from cwt_ext.backends.types import Call, Gradients, GradOutputs, LayerConfig, NeedsInputGrad, Result

#: Products of at least this many multiply-adds go to cuBLAS. Smaller ones would take the GPU less
#: time than the call takes the host, and share a launch of our own.
MIN_CUBLAS_PRODUCT = 2**27

_Matrix = tuple[bool, int, tuple[int, int], tuple[int, int]]  # in scratch?, offset, shape, strides


def architectures() -> list[str]:
    """Return the compiled targets, named as by `torch.cuda.get_arch_list`."""
    try:
        return _module().architectures.split()
    except ImportError:
        return []


def unavailable(device: torch.device) -> str | None:
    """Return the reason why the kernels cannot run on `device`, or None if they can."""
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs, and this torch is for ROCm"
    try:
        module = _module()
    except ModuleNotFoundError:
        return "cwt-ext was built without CUDA; install it again with nvcc on the PATH"
    except ImportError as error:
        return f"the CUDA kernels did not load ({error})"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    try:
        with torch.cuda.device(_index(device)):
            module.check_kernels(_index(device))
    except RuntimeError as error:
        return f"{error} (they were built for {module.architectures})"
    return None


def fits_on_chip(config: LayerConfig, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the recurrent weights stay in registers and shared memory through the time loop."""
    return _fits_on_chip(config, dtype is torch.float64, _index(device))


def forward(call: Call, save: bool) -> tuple[Result, Tensor | None]:
    result, reserve = empty_result(call, call.batch), empty_reserve(call)
    _run(_module().forward, call, reserve, *result, reserve)
    return result, reserve if save else None


def backward(
    call: Call, reserve: Tensor, grad_outputs: GradOutputs, needs_input_grad: NeedsInputGrad
) -> Gradients:
    gradients = empty_gradients(call, needs_input_grad)
    _run(_module().backward, call, reserve, reserve, *grad_outputs, *gradients)
    return gradients


def empty_reserve(call: Call) -> Tensor:
    """Make room, at any clock, for the gates and state of each firing and of the start."""
    config, input = call.config, call.input
    size = weighted_firings(call, zip(config.periods, config.group_sizes, strict=True))
    size += call.batch * config.hidden_size
    size *= config.directions * (6 if config.cell == "lstm" else 2)
    dtype = torch.float64 if input.dtype is torch.float64 else torch.float32
    return input.new_empty(size, dtype=dtype)


class _Workspace:
    """What the compiled code calls back during one pass."""

    def __init__(self, reserve: Tensor) -> None:
        self.reserve = reserve

    def allocate_scratch(self, count: int) -> Tensor:
        # Freed while the kernels are still queued, which is safe on the stream that allocated it.
        self.scratch = self.reserve.new_empty(count)
        return self.scratch

    def multiply(self, left: _Matrix, right: _Matrix, out: _Matrix) -> None:
        # Autocast leaves a call with `out` alone.
        torch.mm(self._matrix(left), self._matrix(right), out=self._matrix(out))

    def _matrix(self, matrix: _Matrix) -> Tensor:
        in_scratch, offset, shape, strides = matrix
        buffer = self.scratch if in_scratch else self.reserve
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


def _run(function: Any, call: Call, reserve: Tensor, *tensors: Any) -> None:
    index = call.input.get_device()
    with torch.cuda.device(index):
        context = _Workspace(reserve), MIN_CUBLAS_PRODUCT, _current_stream(index)
        function(_native(call.config), *arguments(call), *tensors, *context)


def _current_stream(index: int) -> int:
    # What torch's own compiled code calls; the public function builds a Python object each time.
    return torch._C._cuda_getCurrentRawStream(index)


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@cache
def _module() -> Any:
    return import_module("cwt_ext._cuda")


@lru_cache(maxsize=256)
def _native(config: LayerConfig) -> Any:
    return _module().LayerConfig(config.cell, config.periods, config.group_sizes, config.hold)


@lru_cache(maxsize=256)
def _fits_on_chip(config: LayerConfig, float64: bool, index: int) -> bool:
    return _module().fits_on_chip(_native(config), float64, index)
