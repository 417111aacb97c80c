"""Which backend runs a call."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import torch

from cwt_ext.backends import autotune, native, reference, stock
from cwt_ext.backends.native import autograd, cuda
from cwt_ext.backends.types import Call, LayerConfig, Result

Backend = Literal["auto", "native", "stock", "reference"]

_RUNNERS: dict[str, Callable[[Call], Result]] = {
    "native": autograd.run,
    "stock": stock.run,
    "reference": reference.run,
}


class BackendChoice(NamedTuple):
    backend: Backend
    reason: str


_NATIVE = BackendChoice("native", "the compiled kernels can run on this device")
_ON_CHIP = BackendChoice(
    "native", "the recurrent weights fit on chip; the first call checks and times the kernels"
)
_OFF_CHIP = BackendChoice("stock", "no sound kernel keeps the recurrent weights on chip")


def auto_backend(
    device: torch.device | str,
    config: LayerConfig | None = None,
    dtype: torch.dtype = torch.float32,
) -> BackendChoice:
    """Say what `backend="auto"` picks on `device`, and why, without running anything.

    On a GPU this is the fixed rule for the layer, which a call's timing may overturn.
    """
    device = torch.device(device) if isinstance(device, str) else device
    kernels = native.kernels_for(device)
    if isinstance(kernels, str):
        return BackendChoice("stock", kernels)
    if not _is_tuned(device):
        return _NATIVE
    config = config or LayerConfig("lstm", (1,), (1,), False, True, 1)
    return (
        _ON_CHIP
        if autotune.by_rule(config, dtype, cuda.indexed(device)) in autotune.NATIVE
        else _OFF_CHIP
    )


def resolve(backend: str, call: Call, dtype: torch.dtype | None = None) -> str:
    """Replace "auto" with the backend that `call` gets, or would get if cast to `dtype`."""
    known = without_timing(backend, call.input.device)
    if known != "auto":
        return known
    path = autotune.choose(call, dtype or call.input.dtype)
    return "native" if path in autotune.NATIVE else "stock"


def run(backend: str, call: Call) -> Result:
    known = without_timing(backend, call.input.device)
    if known != "auto":
        return _RUNNERS[known](call)
    return autotune.run(autotune.choose(call, call.input.dtype), call)


def without_timing(backend: str, device: torch.device) -> str:
    """Resolve as far as the device alone decides. On a GPU, "auto" stays until there is a call."""
    if backend != "auto" or _is_tuned(device):
        return backend
    return "stock" if isinstance(native.kernels_for(device), str) else "native"


@cache  # `device.type` builds a string each time, and a streaming step counts microseconds
def _is_tuned(device: torch.device) -> bool:
    return device.type == "cuda"
