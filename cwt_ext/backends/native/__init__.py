"""The compiled kernels, by device."""

from functools import cache
from importlib import import_module
from typing import cast

import torch

from cwt_ext.backends.native import cuda
from cwt_ext.backends.types import Kernels


def kernels_for(device: torch.device) -> Kernels | str:
    """Return the kernels that serve `device`, or the reason why none do."""
    return _fixed_kernels(device) or cuda.unavailable(device) or cuda.kernels()


@cache
def _fixed_kernels(device: torch.device) -> Kernels | str | None:
    """None for a GPU, whose answer depends on its state and on settings."""
    if device.type == "cuda":
        return None
    if device.type != "cpu":
        return f"there are no kernels for {device.type} devices"
    try:
        return cast(Kernels, import_module(f"{__name__}.cpu"))
    except ImportError as error:
        return f"the cpu kernels did not load ({error})"


def require_kernels(device: torch.device) -> Kernels:
    kernels = kernels_for(device)
    if isinstance(kernels, str):
        raise RuntimeError(f"backend='native' cannot run on {device}: {kernels}")
    return kernels
