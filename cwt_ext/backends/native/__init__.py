"""The compiled kernels, by device."""

from functools import cache
from importlib import import_module
from typing import cast

import torch

from cwt_ext.backends.types import Kernels


@cache
def kernels_for(device: torch.device) -> Kernels | str:
    """Return the kernels that serve `device`, or the reason why none do."""
    if device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {device.type} devices"
    try:
        module = import_module(f"{__name__}.{device.type}")
    except ImportError as error:
        return f"the {device.type} kernels did not load ({error})"
    reason = module.unavailable(device) if device.type == "cuda" else None
    return reason or cast(Kernels, module)


def require_kernels(device: torch.device) -> Kernels:
    kernels = kernels_for(device)
    if isinstance(kernels, str):
        raise RuntimeError(f"backend='native' cannot run on {device}: {kernels}")
    return kernels
