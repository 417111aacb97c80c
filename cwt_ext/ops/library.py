"""The layer as `torch.library` operators, for compile, export and other tracers.

A whole layer is one node on every backend, so a graph does not grow with the length, and the
clock is a tensor, so a graph serves every clock.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cwt_ext._torch_compat import autograd_inside_operator, evaluated_while_tracing
from cwt_ext.backends import native, recompute, reference
from cwt_ext.backends.autocast import without_autocast
from cwt_ext.backends.native import autograd
from cwt_ext.backends.native.buffers import empty_result
from cwt_ext.backends.selection import without_timing
from cwt_ext.backends.types import Call, Cell, GradOutputs, LayerConfig, Result, Timing
from cwt_ext.ops import eager

# The clock is read on the host, so replaying a CUDA graph would freeze it.
_TAGS = (torch.Tag.cudagraph_unsafe,)

# Where no tracer can know what a call saves (`stock`, and `auto` on a GPU), its reserve is empty
# and stands for a graph kept here, for as long as the reserve lives. A copy of the reserve finds
# none, and then backward repeats the forward pass.
_graphs: WeakKeyDictionary[torch.UntypedStorage, recompute.Graph] = WeakKeyDictionary()


def run(call: Call, backend: str, timing: Timing | None) -> Result:
    """Record `call`, whose clock may be a tensor here."""
    config, input, batch_sizes, h0, c0, weights, clock = call
    # Without a reserve, backward repeats the forward pass. That suits exported programs, which
    # mostly infer, and packed rows or segments, whose reserve has a size that no tracer can know.
    save = (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in call.operands)
        and batch_sizes is None
        and timing is None
        and not is_exporting()
    )
    structure = (
        config.cell,
        list(config.periods),
        list(config.group_sizes),
        config.hold,
        config.bias,
    )
    key = 0
    if save and torch.compiler.is_dynamo_compiling():
        key = _reserve_key(backend, input.device, input.dtype, h0 is not None, *structure)
    clocks, resets, align_end = timing or Timing(clock_tensor(clock))
    tensors = input, h0, c0, list(weights), batch_sizes, clocks
    output, h_n, c_n, _ = layer(*tensors, *structure, backend, save, key, resets, align_end)
    return Result(output, h_n, c_n if config.cell == "lstm" else None)


@evaluated_while_tracing  # traced, torch 2.11's `is_exporting` is true under compile as well
def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@evaluated_while_tracing
def _reserve_key(
    backend: str, device: torch.device, dtype: torch.dtype, has_state: bool, *structure: Any
) -> int:
    """The size of the reserve for a fixed sample call.

    Torch's compile caches outlive a build of this package and do not look at fake kernels. As an
    argument of the operator, this retires the cached code of a build with another reserve.
    """
    cell, periods, group_sizes, hold, bias = structure
    config = LayerConfig(cell, tuple(periods), tuple(group_sizes), hold, bias, 1)
    if without_timing(backend, device) != "native":
        return 0
    sample = torch.empty(1009, 3, 1, dtype=dtype, device="meta")
    state = sample.new_empty(1, 3, config.hidden_size) if has_state else None
    call = Call(config, sample, None, state, state, [], 0)
    return len(native.require_kernels(device).empty_reserve(call))


def clock_tensor(clock: int | Tensor) -> Tensor:
    if isinstance(clock, Tensor):
        return clock
    return torch.full((), clock, dtype=torch.int64, device="cpu")


@torch.library.custom_op("cwt_ext::layer", mutates_args=(), tags=_TAGS)
def layer(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    batch_sizes: Tensor | None,
    clock: Tensor,
    cell: str,
    periods: list[int],
    group_sizes: list[int],
    hold: bool,
    bias: bool,
    backend: str,
    save: bool,
    reserve_key: int,
    resets: Tensor | None = None,
    align_end: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the output, h_n, c_n and the reserve. The last two are empty where there is none."""
    config = config_of(cell, periods, group_sizes, hold, bias, weights)
    start, timing = _read(clock, resets, align_end)
    call, reserve = Call(config, input, batch_sizes, h0, c0, weights, start), None
    with torch.no_grad(), without_autocast(input.device):
        if timing is None and without_timing(backend, input.device) == "native":
            result, reserve = native.require_kernels(input.device).forward(call, save)
        elif save:
            result, reserve = _run_and_keep_graph(backend, call)
        else:
            result = eager.run(backend, timing, call)
    return result.output, result.h_n, _or_empty(result.c_n, input), _or_empty(reserve, input)


def _run_and_keep_graph(backend: str, call: Call) -> tuple[Result, Tensor]:
    call, reserve = call.detached(), call.input.new_empty(0)
    with autograd_inside_operator():
        wanted = [True] * len(call.operands)
        graph = recompute.Graph(partial(eager.run, backend, None), call, wanted)
    _graphs[reserve.untyped_storage()] = graph
    # The graph may read its results, and compiled code may write over an operator's.
    parts: list[Any] = [part if part is None else part.detach().clone() for part in graph.result]
    return Result(*parts), reserve


@layer.register_fake
def _layer_shapes(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    batch_sizes: Tensor | None,
    clock: Tensor,
    cell: str,
    periods: list[int],
    group_sizes: list[int],
    hold: bool,
    bias: bool,
    backend: str,
    save: bool,
    reserve_key: int,
    resets: Tensor | None = None,
    align_end: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    config = config_of(cell, periods, group_sizes, hold, bias, weights)
    call = Call(config, input, batch_sizes, h0, c0, weights, 0)
    batch: int | torch.SymInt
    if batch_sizes is None:
        batch = input.shape[1]
    elif h0 is not None:
        batch = h0.shape[1]
    elif type(batch_sizes) is Tensor:  # beside meta tensors it has real values
        batch = int(batch_sizes[0])
    else:
        batch = torch.library.get_ctx().new_dynamic_size()
    output, h_n, c_n = empty_result(call, batch)
    reserve = None
    if save and not input.is_meta and without_timing(backend, input.device) == "native":
        reserve = native.require_kernels(input.device).empty_reserve(call)
    return output, h_n, _or_empty(c_n, input), _or_empty(reserve, input)


@torch.library.custom_op("cwt_ext::layer_backward", mutates_args=(), tags=_TAGS)
def layer_backward(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    wanted: list[bool],
    grad_output: Tensor | None,
    grad_h_n: Tensor | None,
    grad_c_n: Tensor | None,
    reserve: Tensor | None,
    batch_sizes: Tensor | None,
    clock: Tensor,
    cell: str,
    periods: list[int],
    group_sizes: list[int],
    hold: bool,
    bias: bool,
    backend: str,
    resets: Tensor | None = None,
    align_end: bool = False,
) -> list[Tensor]:
    """Return the `wanted` ones among the gradients of input, h0, c0 and weights."""
    config = config_of(cell, periods, group_sizes, hold, bias, weights)
    start, timing = _read(clock, resets, align_end)
    call = Call(config, input, batch_sizes, h0, c0, weights, start)
    grad_outputs = GradOutputs(grad_output, grad_h_n, grad_c_n)
    if timing is None and without_timing(backend, input.device) == "native":
        kernels = native.require_kernels(input.device)
        reserve = cast(Tensor, kernels.forward(call, True)[1]) if reserve is None else reserve
        grads = autograd.gradients(kernels, call, reserve, grad_outputs, wanted)
        return [cast(Tensor, grad) for grad, want in zip(grads, wanted, strict=True) if want]

    graph = None if reserve is None else _graphs.pop(reserve.untyped_storage(), None)
    with autograd_inside_operator(), torch.no_grad():
        graph = graph or recompute.Graph(partial(eager.run, backend, timing), call, wanted)
        grads = graph.gradients(grad_outputs, wanted)
    # Autograd may return views of one buffer, which an operator may not.
    return [g.clone(memory_format=torch.contiguous_format) for g in grads if g is not None]


@layer_backward.register_fake
def _gradient_shapes(
    input: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Tensor],
    wanted: list[bool],
    *_: Any,
) -> list[Tensor]:
    arguments = zip((input, h0, c0, *weights), wanted, strict=True)
    return [
        tensor.new_empty(tensor.shape) for tensor, want in arguments if tensor is not None and want
    ]


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    input, h0, c0, weights, batch_sizes, clock, *options, resets, ctx.align_end = inputs
    *ctx.structure, ctx.backend, save, _ = options
    reserve = output[3] if save else None
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(reserve, batch_sizes, clock, resets, input, h0, c0, *weights)


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple:
    reserve, batch_sizes, clock, resets, input, h0, c0, *weights = ctx.saved_tensors
    cell, periods, group_sizes, hold, bias = ctx.structure
    config = config_of(cell, periods, group_sizes, hold, bias, weights)
    grad_outputs = GradOutputs(grads[0], grads[1], grads[2] if config.cell == "lstm" else None)
    wanted = [*ctx.needs_input_grad[:3], *ctx.needs_input_grad[3]]
    if torch.is_grad_enabled():
        start, timing = _read(clock, resets, ctx.align_end)
        call = Call(config, input, batch_sizes, h0, c0, weights, start)
        found = recompute.gradients(
            partial(reference.run, timing=timing), call, grad_outputs, wanted
        )
    else:
        saved = (reserve, batch_sizes, clock, *ctx.structure, ctx.backend, resets, ctx.align_end)
        dense = iter(layer_backward(input, h0, c0, weights, wanted, *grad_outputs, *saved))
        found = [next(dense) if want else None for want in wanted]
    return *found[:3], found[3:], *[None] * (len(ctx.needs_input_grad) - 4)


layer.register_autograd(_differentiate, setup_context=_remember)


def config_of(
    cell: str,
    periods: Sequence[int],
    group_sizes: Sequence[int],
    hold: bool,
    bias: bool,
    weights: Sequence[object],
) -> LayerConfig:
    """Rebuild a `LayerConfig` from an operator's arguments."""
    directions = len(weights) // (4 if bias else 2)
    periods, group_sizes = tuple(map(int, periods)), tuple(map(int, group_sizes))
    return LayerConfig(cast(Cell, cell), periods, group_sizes, hold, bias, directions)


def _read(clock: Tensor, resets: Tensor | None, align_end: bool) -> tuple[int, Timing | None]:
    """Return a call's clock, or the timing that takes its place."""
    if (clock < 0).any() if clock.dim() else int(clock) < 0:
        raise ValueError(f"clock must not be negative, got {clock.tolist()}")
    if clock.dim() or resets is not None or align_end:
        return 0, Timing(clock, resets, align_end)
    return int(clock), None


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
