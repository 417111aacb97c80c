"""Backends compute in the dtype that they are given, so autocast is off while they run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from cwt_ext.backends.types import Call, Result


def without_autocast(device: torch.device) -> AbstractContextManager:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()  # `torch.autocast` takes microseconds even to do nothing


def converted(call: Call, dtype: torch.dtype) -> Call:
    input, h0, c0, *weights = (_to(tensor, dtype) for tensor in call.operands)
    return call._replace(input=input, h0=h0, c0=c0, weights=weights)


def run_widened(run: Callable[[Call], Result], call: Call, dtype: torch.dtype) -> Result:
    """Compute in float32, and give the result in `dtype`."""
    return Result(*(_to(tensor, dtype) for tensor in run(converted(call, torch.float32))))


def _to(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.to(dtype)
