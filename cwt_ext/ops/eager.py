"""A call, run now on its backend."""

from functools import partial

from cwt_ext.backends import reference, selection
from cwt_ext.backends.types import Call, Result, Timing
from cwt_ext.ops import segments


def run(backend: str, timing: Timing | None, call: Call) -> Result:
    if timing is None:
        return selection.run(backend, call)
    if backend == "reference":
        return reference.run(call, timing)
    return segments.run(partial(run, backend, None), call, timing)
