"""What `auto` runs on a GPU: the fastest path that has been seen to be right on that device.

A native path must pass `self_check` before its first use. The candidates are then timed on the
call itself, and the winner serves all calls of about that shape.
"""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

import torch

from cwt_ext._torch_compat import cudnn_rnn_uses_tf32
from cwt_ext.backends import self_check, stock
from cwt_ext.backends.native import autograd, cuda
from cwt_ext.backends.types import Call, LayerConfig, Result

Path = Literal["mma", "plain", "stock", "padded"]

NATIVE: tuple[Path, ...] = ("mma", "plain")

_ROUNDS, _ENOUGH_SECONDS = 5, 0.05  # for each candidate
_MARGIN = 1.05  # by which the kernels must win, so that noise does not cost speed


class ShapeClass(NamedTuple):
    """Calls that share a choice. Steps and batch are rounded up to a power of two."""

    device: torch.device
    config: LayerConfig
    inputs: int
    steps: int
    batch: int
    packed: bool
    dtype: torch.dtype
    tf32: bool
    training: bool
    fixed: bool  # chosen by the fixed rule, not by time


class Decision(NamedTuple):
    path: Path
    passed: tuple[Path, ...]  # the self-check
    seconds: dict[Path, float]  # empty under the fixed rule


_decisions: dict[ShapeClass, Decision] = {}
_faults: dict[tuple[torch.device, Path], str] = {}
_passed: set[self_check.Sample] = set()
_fixers: list[None] = []  # one for each open `fixed_choice`
_deciding = threading.Lock()


@contextmanager
def fixed_choice() -> Iterator[None]:
    """Make `auto` choose by a rule and not by timing, so that a run on a GPU repeats exactly.

    Like torch's own switches, it holds for the whole process. It can also decorate a function.
    """
    _fixers.append(None)
    try:
        yield
    finally:
        _fixers.pop()


def decisions() -> dict[ShapeClass, Decision]:
    """Return what `auto` has chosen on GPUs so far in this process."""
    return dict(_decisions)


def faults() -> dict[tuple[torch.device, Path], str]:
    """Return the native paths that failed their check, and how."""
    return dict(_faults)


def run(path: Path, call: Call) -> Result:
    if path in NATIVE:
        return autograd.run(call, cuda.kernels(path == "mma"))
    return stock.run(call, padded=path == "padded")


def choose(call: Call, dtype: torch.dtype) -> Path:
    """Return the path for `call`, were it cast to `dtype`."""
    shape = _shape_class(call, dtype)
    if decision := _decisions.get(shape):
        return decision.path
    fallback = _stock_path(call.config)
    # Nothing can be checked during a capture, which should follow a warm-up anyway.
    if not shape.batch or _capturing() or cuda.unavailable(shape.device):
        return fallback
    with _deciding:
        known = faults()
        if shape not in _decisions:
            _decisions[shape] = _in_fresh_thread(shape.device, partial(_decide, call, shape))
        path, found = _decisions[shape].path, _faults.keys() - known.keys()
    for device, failed in sorted(found, key=str):
        warnings.warn(
            f"cwt-ext's {failed!r} kernels failed their check on {device}, so backend='auto' "
            f"will not use them: {_faults[device, failed]}. Please report this.",
            RuntimeWarning,
            stacklevel=2,
        )
    return path


def by_rule(config: LayerConfig, dtype: torch.dtype, device: torch.device) -> Path:
    """The first sound native path that keeps every recurrent weight on chip, or else `stock`."""
    for path in _native_paths(config, dtype, device):
        methods = cuda.kernels(path == "mma").methods(config, dtype, device)
        if not {"streamed", "stepwise"} & {*methods}:
            return path
    return _stock_path(config)


def _shape_class(call: Call, dtype: torch.dtype) -> ShapeClass:
    config, input, batch_sizes = call[:3]
    steps, batch = len(input if batch_sizes is None else batch_sizes), call.batch
    return ShapeClass(
        input.device,
        config,
        input.shape[-1],
        1 << (steps - 1).bit_length(),
        batch and 1 << (batch - 1).bit_length(),
        batch_sizes is not None,
        dtype,
        cudnn_rnn_uses_tf32(),
        torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call.operands),
        bool(_fixers)
        or torch.are_deterministic_algorithms_enabled()
        or torch.backends.cudnn.deterministic,
    )


def _stock_path(config: LayerConfig) -> Path:
    return "stock" if config.dense else "padded"


def _native_paths(config: LayerConfig, dtype: torch.dtype, device: torch.device) -> list[Path]:
    if dtype not in self_check.TOLERANCES:
        return []
    on_tensor_cores = "mma" in cuda.kernels(True).methods(config, dtype, device)
    paths = NATIVE if on_tensor_cores else NATIVE[1:]
    return [path for path in paths if (device, path) not in _faults]


def _decide(call: Call, shape: ShapeClass) -> Decision:
    config, dtype, device = shape.config, shape.dtype, shape.device
    wanted = [tensor is not None and tensor.requires_grad for tensor in call.operands]
    call = call.detached(dtype)
    try:
        if shape.fixed:
            while (path := by_rule(config, dtype, device)) in NATIVE:
                if _passes(path, call):
                    return Decision(path, (path,), {})
            return Decision(path, (), {})
        passed = [path for path in _native_paths(config, dtype, device) if _passes(path, call)]
    except torch.OutOfMemoryError:  # which is no fault of the kernels, but leaves them unproven
        return Decision(_stock_path(config), (), {})

    for tensor, want in zip(call.operands, wanted, strict=True):
        if tensor is not None and want and shape.training:
            tensor.requires_grad_()
    candidates: list[Path] = ["stock", "padded", *passed]
    seconds = {path: _seconds(path, call, shape.training) for path in candidates}
    best = min(candidates, key=lambda path: seconds[path] * (_MARGIN if path in NATIVE else 1))
    return Decision(best, tuple(passed), seconds)


def _passes(path: Path, call: Call) -> bool:
    device = call.input.device
    for sample in self_check.samples(cuda.kernels(path == "mma"), call):
        if sample not in _passed and (fault := self_check.fault(sample)):
            _faults[device, path] = fault
            for shape, decision in decisions().items():
                if (shape.device, decision.path) == (device, path):
                    del _decisions[shape]
            return False
        _passed.add(sample)
    return True


def _seconds(path: Path, call: Call, training: bool) -> float:
    """The best time of a call and its backward pass, host included. Infinite if it fails."""
    leaves = [tensor for tensor in call.operands if tensor is not None and tensor.requires_grad]
    wait = partial(torch.get_device_module(call.input.device).synchronize, call.input.device)

    def step() -> float:
        wait()
        start = time.perf_counter()
        with torch.set_grad_enabled(training):
            output = run(path, call).output
        if training:
            torch.autograd.grad(output, leaves, output.detach(), allow_unused=True)
        wait()
        return time.perf_counter() - start

    times: list[float] = []
    try:
        step()  # loads kernels and grows the allocator's pool
        while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
            times.append(step())
    except RuntimeError:  # such as a lack of memory. If all fail, `stock` will raise it
        return math.inf
    return min(times)


def _in_fresh_thread(device: torch.device, decide: Callable[[], Decision]) -> Decision:
    """A new thread has none of the caller's modes, autocast, or hooks on saved tensors."""
    module = torch.get_device_module(device)
    stream = module.current_stream(device)

    def work() -> Decision:
        # Autograd's own thread for the device may be the caller, and so cannot help.
        with (
            torch.cuda.device(cuda.device_index(device)),
            module.stream(stream),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return decide()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
