"""The CUDA kernels: lend them torch's memory, stream and cuBLAS.

Importing this module never fails and never touches the driver.
"""

import ctypes
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwt_ext._torch_compat import TORCH_LIBRARY, cudnn_rnn_uses_tf32
from cwt_ext.backends.native.buffers import (
    arguments,
    empty_gradients,
    empty_result,
    weighted_firings,
)
from cwt_ext.backends.types import Call, Gradients, GradOutputs, LayerConfig, NeedsInputGrad, Result

#: A band whose bulk product has at least this many multiply-adds uses cuBLAS. Smaller ones would
#: take the GPU less time than the calls take the host, and share a launch of our own.
MIN_CUBLAS_PRODUCT = 2**26

#: Inference is cut into windows to save memory only beyond this, since each costs launches.
MIN_SCRATCH_BYTES = 2**25


class CudaKernels(NamedTuple):
    """The kernels with one choice of settings, which both passes of a call must share."""

    mma: bool  # the time loop runs on tensor cores where it can
    tf32: bool
    min_cublas_product: int
    min_scratch_bytes: int

    def forward(self, call: Call, save: bool) -> tuple[Result, Tensor | None]:
        result = empty_result(call, call.batch)
        reserve = self.empty_reserve(call) if save else None
        self._run(_module().forward, call, *result, reserve)
        return result, reserve

    def backward(
        self,
        call: Call,
        reserve: Tensor,
        grad_outputs: GradOutputs,
        needs_input_grad: NeedsInputGrad,
    ) -> Gradients:
        gradients = empty_gradients(call.input, call.h0, call.c0, call.weights, needs_input_grad)
        self._run(_module().backward, call, reserve, *grad_outputs, *gradients)
        return gradients

    def empty_reserve(self, call: Call) -> Tensor:
        size = call.config.directions * weighted_firings(
            call.input, call.batch, _record_widths(call.config)
        )
        return _empty_sums(call.input, size)

    def methods(self, config: LayerConfig, dtype: torch.dtype, device: torch.device) -> list[str]:
        """Say how each band would run, in the words of `describe_methods` in passes.h."""
        return _methods(self, config, dtype, device_index(device))

    def _run(self, function: Any, call: Call, *tensors: Any) -> None:
        index = call.input.get_device()
        with torch.cuda.device(index):
            context = self, _device(index), _current_stream(index), _Library(call.input)
            function(_native(call.config), *arguments(call), *tensors, *context)


def kernels(mma: bool = True) -> CudaKernels:
    """Return the kernels under today's settings. TF32 follows cuDNN's switch, as `nn.LSTM` does."""
    return CudaKernels(mma, cudnn_rnn_uses_tf32(), MIN_CUBLAS_PRODUCT, MIN_SCRATCH_BYTES)


def architectures() -> list[str]:
    """Return the compiled targets, named as by `torch.cuda.get_arch_list`."""
    try:
        return _module().architectures.split()
    except ImportError:
        return []


def unavailable(device: torch.device) -> str | None:
    """Return the reason why the kernels cannot run on `device`, or None if they can.

    A device that fails is asked again next time, since it may only have been busy or full.
    """
    if reason := _missing():
        return reason
    try:
        _device(device_index(device))
    except RuntimeError as error:
        return f"{error} (they were built for {_module().architectures})"
    return None


def device_index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def indexed(device: torch.device) -> torch.device:
    """Return the device as a tensor on it would name it."""
    return torch.device("cuda", device_index(device)) if device.type == "cuda" else device


class _Library:
    """What the compiled code calls back during one pass."""

    def __init__(self, input: Tensor) -> None:
        self.input = input

    def allocate_scratch(self, count: int) -> Tensor:
        # Freed while the kernels are still queued, which is safe on the stream that allocated it.
        self.scratch = _empty_sums(self.input, count)
        return self.scratch

    def cublas(self) -> tuple[int, int]:
        return _gemm(), torch.cuda.current_blas_handle()


def _empty_sums(input: Tensor, size: int) -> Tensor:
    return input.new_empty(size, dtype=torch.promote_types(input.dtype, torch.float32))


def _current_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


@cache
def _missing() -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs, and this torch is for ROCm"
    try:
        _module()
    except ModuleNotFoundError:
        return "cwt-ext was built without CUDA; install it again with nvcc on the PATH"
    except ImportError as error:
        return f"the CUDA kernels did not load ({error})"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    return None if _gemm() else "this torch does not share its cuBLAS"


@cache
def _gemm() -> int:
    """The address of `cublasGemmEx` among the libraries that torch depends on, or zero."""
    function = getattr(ctypes.CDLL(TORCH_LIBRARY), "cublasGemmEx", None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


@cache
def _module() -> Any:
    return import_module("cwt_ext._cuda")


@cache
def _device(index: int) -> Any:
    with torch.cuda.device(index):
        return _module().Device(index)


@lru_cache(maxsize=256)
def _native(config: LayerConfig) -> Any:
    return _module().LayerConfig(config.cell, config.periods, config.group_sizes, config.hold)


@lru_cache(maxsize=256)
def _record_widths(config: LayerConfig) -> list[tuple[int, int]]:
    return _module().record_widths(_native(config))


@lru_cache(maxsize=256)
def _methods(self: CudaKernels, config: LayerConfig, dtype: torch.dtype, index: int) -> list[str]:
    like = torch.empty(0, dtype=dtype, device="cpu")
    return _module().methods(_native(config), like, self, _device(index))
