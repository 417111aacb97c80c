"""Which backend runs a call."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from cwt_ext.backends import native, reference, stock
from cwt_ext.backends.native import autograd
from cwt_ext.backends.types import Call, LayerConfig, Result

Backend = Literal["auto", "native", "stock", "reference"]

RUNNERS: dict[str, Callable[[Call], Result]] = {
    "native": autograd.run,
    "stock": stock.run,
    "reference": reference.run,
}


class BackendChoice(NamedTuple):
    backend: Backend
    reason: str


_CPU = torch.device("cpu")
_NATIVE = BackendChoice("native", "the compiled kernels can run on this device")
_TOO_WIDE = BackendChoice("stock", "the recurrent weights do not fit on chip")


def auto_backend(
    device: torch.device | str,
    config: LayerConfig | None = None,
    dtype: torch.dtype = torch.float32,
) -> BackendChoice:
    """Say what `backend="auto"` picks on `device`, and why. On a GPU the layer's size matters."""
    device = torch.device(device) if isinstance(device, str) else device
    kernels = native.kernels_for(device)
    if isinstance(kernels, str):
        return BackendChoice("stock", kernels)
    fits = getattr(kernels, "fits_on_chip", None)
    if config is not None and fits is not None and not fits(config, dtype, device):
        return _TOO_WIDE
    return _NATIVE


def resolve(backend: str, call: Call) -> str:
    """Replace "auto" with the backend that it stands for."""
    if backend != "auto":
        return backend
    input = call.input
    if input.is_cpu:  # where size does not matter, and each microsecond does
        return "stock" if isinstance(native.kernels_for(_CPU), str) else "native"
    return auto_backend(input.device, call.config, input.dtype).backend
