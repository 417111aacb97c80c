"""The precision that a call runs in: autocast, and half dtypes."""

from collections.abc import Callable

import torch
from torch import Tensor

from cwt_ext.backends.autocast import without_autocast
from cwt_ext.backends.types import Call, Result

_HALVES = (torch.float16, torch.bfloat16)


def autocast_dtype(weight: Tensor) -> torch.dtype | None:
    """The dtype that autocast asks of a layer with this weight, if it applies."""
    device = "cpu" if weight.is_cpu else weight.device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or weight.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(device)


def run_in(dtype: torch.dtype, run: Callable[[Call], Result], call: Call, widen: bool) -> Result:
    """Give `run`'s result in `dtype`. With `widen`, halves are computed in float32."""
    working = torch.float32 if widen and dtype in _HALVES else dtype
    call = call._replace(
        input=call.input.to(working),
        h0=_to(call.h0, working),
        c0=_to(call.c0, working),
        weights=[weight.to(working) for weight in call.weights],
    )
    with without_autocast(call.input.device):
        output, h_n, c_n = run(call)
    return Result(output.to(dtype), h_n.to(dtype), _to(c_n, dtype))


def _to(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
