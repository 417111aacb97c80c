"""The three routes into the same maths.

Eager calls go straight to their backend. Tracers get the `torch.library` operator. `torch.func`
and forward-mode differentiation get the reference, which is made of operations that they know.
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cwt_ext._torch_compat import dispatch_modes, evaluated_while_tracing, in_transform, is_tracing
from cwt_ext.backends import reference
from cwt_ext.backends.native import kernels_for
from cwt_ext.backends.types import IN_MEMORY, Call, Result, Timing
from cwt_ext.ops import eager, library, precision

Route = Literal["eager", "operator", "reference"]

_USUAL = (torch.float32, torch.float64)


def is_eager() -> bool:
    """Whether nothing is tracing or transforming the code that is running."""
    return not (is_compiling() or in_transform() or dispatch_modes() or is_tracing())


def route_for(input: Tensor, *others: Tensor | None) -> Route:
    """The route for a call with these tensors."""
    if in_transform():
        return "reference"
    # Subclasses and meta tensors may have no memory for the kernels to read.
    if is_eager() and IN_MEMORY.issuperset(map(type, (input, *others))) and not input.is_meta:
        return "eager"
    return "operator"


def run_layer(call: Call, backend: str, route: Route, timing: Timing | None = None) -> Result:
    """Run one layer. On the operator's route the clock may be a tensor."""
    input, lowered = call.input, precision.autocast_dtype(call.weights[0])
    if lowered is None and input.dtype in _USUAL:
        return _follow(backend, route, timing, call)
    if input.is_complex():  # which only torch's own operations take
        return _follow("stock" if backend == "auto" else backend, route, timing, call)
    dtype = lowered or input.dtype
    if dtype == torch.bfloat16 and _reaches_cpu_kernels(call, backend, route):
        return _follow(backend, route, timing, precision.for_cpu_kernels(call))
    # Most CPUs have no half arithmetic, and the reference would round the state on every step.
    widen = input.is_cpu or "reference" in (backend, route)
    follow = partial(_follow, backend, route, timing)
    return precision.run_in(dtype, follow, call, widen)


def _reaches_cpu_kernels(call: Call, backend: str, route: Route) -> bool:
    """An exported program may be run by something else, so it gets operands of one dtype."""
    if route != "eager" and (route == "reference" or not is_compiling() or library.is_exporting()):
        return False
    return call.input.is_cpu and backend in ("auto", "native") and _has_cpu_kernels()


@evaluated_while_tracing
def _has_cpu_kernels() -> bool:
    return not isinstance(kernels_for(torch.device("cpu")), str)


def _follow(backend: str, route: Route, timing: Timing | None, call: Call) -> Result:
    if route == "eager":
        return eager.run(backend, timing, call)
    if route == "operator":
        return library.run(call, backend, timing)
    return reference.run(call, timing)
