"""The precision that a call runs in: autocast, and half dtypes."""

from collections.abc import Callable

import torch

from cwt_ext.backends.autocast import converted, run_widened, without_autocast
from cwt_ext.backends.types import Call, Result

_HALVES = (torch.float16, torch.bfloat16)
_BESIDE_BFLOAT16 = {torch.float32, torch.bfloat16}


def autocast_dtype(weight: torch.Tensor) -> torch.dtype | None:
    """The dtype that autocast asks of a layer with this weight, if it applies."""
    device = "cpu" if weight.is_cpu else weight.device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or weight.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(device)


def run_in(dtype: torch.dtype, run: Callable[[Call], Result], call: Call, widen: bool) -> Result:
    """Give `run`'s result in `dtype`. With `widen`, halves are computed in float32."""
    with without_autocast(call.input.device):
        if widen and dtype in _HALVES:
            return run_widened(run, call, dtype)
        return run(converted(call, dtype))


def for_cpu_kernels(call: Call) -> Call:
    """Give a call a bfloat16 input. Beside it the CPU kernels read float32 too, with no copy."""
    if call.input.dtype != torch.bfloat16:
        call = call._replace(input=call.input.bfloat16())
    weights = {weight.dtype for weight in call.weights}
    states = {state.dtype for state in (call.h0, call.c0) if state is not None}
    if len(weights) == 1 and weights | states <= _BESIDE_BFLOAT16:
        return call
    return converted(call, torch.bfloat16)
