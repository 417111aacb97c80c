"""The three routes into the same maths.

Eager calls go straight to their backend. Tracers get the `torch.library` operator. `torch.func`
and forward-mode differentiation get the reference, which is made of operations that they know.
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from cwt_ext._torch_compat import dispatch_modes, in_transform
from cwt_ext.backends import reference
from cwt_ext.backends.selection import RUNNERS, resolve
from cwt_ext.backends.types import Call, Result
from cwt_ext.ops import library, precision

Route = Literal["eager", "operator", "reference"]

_PLAIN = (Tensor, torch.nn.Parameter)
_USUAL = (torch.float32, torch.float64)


def route_for(input: Tensor) -> Route:
    if in_transform():
        return "reference"
    if is_compiling() or dispatch_modes() or is_tracing():
        return "operator"
    # Meta tensors and subclasses may have no memory for the kernels to read.
    return "eager" if type(input) in _PLAIN and not input.is_meta else "operator"


def run_layer(call: Call, backend: str, route: Route) -> Result:
    """Run one layer. On the operator's route the clock may be a tensor."""
    input, lowered = call.input, precision.autocast_dtype(call.weights[0])
    if lowered is None and input.dtype in _USUAL:
        return _follow(backend, route, call)
    if input.is_complex():  # which only torch's own operations take
        return _follow("stock" if backend == "auto" else backend, route, call)
    # Most CPUs have no half arithmetic, and the reference would round the state on every step.
    widen = input.is_cpu or "reference" in (backend, route)
    return precision.run_in(lowered or input.dtype, partial(_follow, backend, route), call, widen)


def _follow(backend: str, route: Route, call: Call) -> Result:
    if route == "eager":
        return RUNNERS[resolve(backend, call)](call)
    return library.run(call, backend) if route == "operator" else reference.run(call)
