"""torch's own `LSTM`, `GRU` and `RNN`, on the kernels wherever those are faster.

These classes add no attribute to torch's, so that `accelerate` need only change an object's class.
"""

from functools import lru_cache, partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from cwt_ext._torch_compat import (
    before_next_call,
    dynamo_traces_rnns,
    has_amx,
    outside_dynamo,
    rnn_weights,
)
from cwt_ext.backends.autocast import converted, without_autocast
from cwt_ext.backends.layers import layer_of
from cwt_ext.backends.selection import resolve
from cwt_ext.backends.types import Call, Cell, LayerConfig, Result, Timing
from cwt_ext.nn import inputs, layout, state_dicts
from cwt_ext.ops import segments, shortcut
from cwt_ext.ops.frozen import FrozenStack
from cwt_ext.ops.library import clock_tensor
from cwt_ext.ops.precision import autocast_dtype
from cwt_ext.ops.route import is_eager, route_for
from cwt_ext.ops.stack import run_stack

_CELLS: dict[str, Cell] = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}
_DTYPES = (torch.float32, torch.float64)


class DenseBase(nn.RNNBase):
    """What the three layers share. It comes just before torch's class among their bases."""

    #: This class without the kernels.
    torch_class: ClassVar[type[nn.RNNBase]]
    _frozen: FrozenStack | None = None

    def forward(
        self, input: layout.Input, hx: Any = None, *, resets: layout.Input | None = None
    ) -> tuple[Any, Any]:
        """As torch's layer. Where the (steps, batch) mask `resets` is true, that row's state is
        zero before the step."""
        if not dynamo_traces_rnns():
            return _forward(self, input, hx, resets)
        if resets is None:
            return super().forward(input, hx)
        return _forward_with_resets(self, input, hx, resets)

    def _torch_forward(self, input: Any, hx: Any) -> tuple[Any, Any]:
        return super().forward(input, hx)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if state_dicts.periods_match(_config_of(self), prefix, metadata, errors=rest[-1]):
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript takes only torch's own class, and puts what this returns into the model
        that it was given. So the layer is of that class until it is next called."""
        if (kind := type(self)).forward is DenseBase.forward:
            before_next_call(self, partial(setattr, self, "__class__", kind))
            self.__class__ = self.torch_class  # type: ignore[assignment]
        return self


class LSTM(DenseBase, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments and numbers, on the fused kernels."""

    torch_class = nn.LSTM


class GRU(DenseBase, nn.GRU):
    """`torch.nn.GRU`, with the same arguments and numbers, on the fused kernels."""

    torch_class = nn.GRU


class RNN(DenseBase, nn.RNN):
    """`torch.nn.RNN`, with the same arguments and numbers, on the fused kernels."""

    torch_class = nn.RNN


@outside_dynamo
def _forward(layer: DenseBase, input: Any, hx: Any, resets: Any) -> tuple[Any, Any]:
    plain, frozen = resets is None and is_eager(), layer._frozen is not None
    if plain and frozen and (results := _take_shortcut(layer, input, hx, None)):
        return results
    if isinstance(input, torch.fx.Proxy) and type(layer).forward is DenseBase.forward:
        return _record_as_leaf(layer, input, hx, resets)
    if resets is not None:
        return _forward_with_resets(layer, input, hx, resets)
    if not plain or layer.proj_size or (not frozen and _torch_trains_faster(layer, input)):
        return layer._torch_forward(input, hx)
    weights = rnn_weights(layer)  # once, since a parametrization computes them
    if not frozen and (results := _take_shortcut(layer, input, hx, weights)):
        return results
    call = _call_for_kernels(layer, input, hx, weights)
    if call is None:
        return layer._torch_forward(input, hx)
    if not frozen and autocast_dtype(call.input) and _stays_in_float32(call):
        with without_autocast(call.input.device):
            result = run_stack(layer, converted(call, torch.float32), "auto", "eager")
    else:
        result = run_stack(layer, call, "auto", "eager")
    return _like_torch(layer, input, result)


def _torch_trains_faster(layer: DenseBase, input: Any) -> bool:
    """Over a step or two, packing a wide GRU's or RNN's weights and gradients does not pay."""
    if layer.mode == "LSTM" or layer.hidden_size < 256 or not torch.is_grad_enabled():
        return False
    if type(input) is not torch.Tensor or not input.is_cpu or input.dim() < 2:
        return False
    return input.shape[-2 if layer.batch_first else 0] <= 2


def _take_shortcut(
    layer: DenseBase, input: Any, hx: Any, weights: list[Any] | None
) -> tuple[Any, Any] | None:
    """A frozen layer needs no `weights`."""
    is_lstm = layer.mode == "LSTM"
    if not is_lstm or hx is None:
        h, c = hx, None
    elif isinstance(hx, tuple) and len(hx) == 2 and hx[0] is not None:
        h, c = hx
    else:
        return None
    if weights is None:
        result = shortcut.run_frozen(layer, input, h, c, 0)
    elif layer.mode == "GRU" and torch.is_autocast_enabled("cpu"):
        return None  # for `_stays_in_float32` to decide
    elif has_amx() and (autocast_dtype(weights[0]) or weights[0].dtype) not in _DTYPES:
        return None  # and this for `_takes_dtype`
    else:
        config = _cached_config(layer.mode, layer.hidden_size, layer.bias, layer.bidirectional)
        result = shortcut.run(layer, config, input, h, c, weights, 0)
    return result and (result[0], result[1:] if is_lstm else result[1])


def _stays_in_float32(call: Call) -> bool:
    """Under CPU autocast, torch's GRU and its LSTM on packed rows return their state's dtype."""
    cell, state = call.config.cell, call.input if call.h0 is None else call.h0
    by_steps = cell == "gru" or (cell == "lstm" and call.batch_sizes is not None)
    return by_steps and state.is_cpu and state.dtype == torch.float32


def _takes_dtype(call: Call) -> bool:
    lowered = autocast_dtype(call.input)
    if not call.input.is_cpu:  # under any autocast, torch's cuDNN call may answer in float16
        return lowered != torch.bfloat16
    dtype = lowered or call.input.dtype
    if dtype != torch.bfloat16:
        return dtype in _DTYPES
    return call.config.cell != "lstm" or not has_amx()  # which torch's LSTM uses, and we do not


def _call_for_kernels(layer: DenseBase, input: Any, hx: Any, weights: list[Any]) -> Call | None:
    """Return the call, or None if torch would do it as well or better."""
    try:
        call = _checked_call(layer, input, hx, weights)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None  # torch will say what is wrong, in the words that its users know
    x = call.input
    if route_for(*call.operands) != "eager":
        return None
    if layer._frozen is not None:
        return call
    if not _takes_dtype(call):
        return None
    first = call if x.is_cpu else layer_of(call, 0, layer.num_layers, x)
    dtype = None if x.is_cpu else autocast_dtype(call.weights[0])
    return call if resolve("auto", first, dtype) == "native" else None


def _forward_with_resets(layer: DenseBase, input: Any, hx: Any, resets: Any) -> tuple[Any, Any]:
    call = _checked_call(layer, input, hx, rnn_weights(layer))
    mask = layout.time_major_resets(layer, input, resets, call.batch)
    timing, route = Timing(clock_tensor(0), mask), route_for(*call.operands)
    if not layer.proj_size:
        result = run_stack(layer, call, "auto", route, timing)
    elif route == "eager":
        result = segments.run(partial(_run_on_torch, layer), call, timing)
    else:
        raise NotImplementedError("resets= with proj_size cannot be traced or transformed")
    return _like_torch(layer, input, result)


def _run_on_torch(layer: DenseBase, call: Call) -> Result:
    """Run a whole stack with projections, which no backend has."""
    hx = None if call.h0 is None else (call.h0, call.c0)
    if call.batch_sizes is not None:
        packed, state = layer._torch_forward(PackedSequence(call.input, call.batch_sizes), hx)
        return Result(packed.data, *state)
    time = int(layer.batch_first)
    output, state = layer._torch_forward(call.input.transpose(0, time), hx)
    return Result(output.transpose(0, time), *state)


def _record_as_leaf(layer: DenseBase, input: Any, hx: Any, resets: Any) -> Any:
    """`torch.fx` keeps torch's layers whole, but knows them by their module's name."""
    options = {} if resets is None else {"resets": resets}
    target = input.tracer.path_of_module(layer)
    return input.tracer.create_proxy("call_module", target, (input, hx), options)


def _checked_call(layer: DenseBase, input: Any, hx: Any, weights: list[Any]) -> Call:
    h, c = inputs.split_state(hx, pair=layer.mode == "LSTM")
    x, batch_sizes, h, c, _, _ = layout.time_major(layer, input, h, c, weights[0])
    return Call(_config_of(layer), x, batch_sizes, h, c, weights, 0)


def _like_torch(layer: DenseBase, input: Any, result: Result) -> tuple[Any, Any]:
    output, h, c = layout.like_input(layer, input, result)
    return output, h if c is None else (h, c)


def _config_of(layer: DenseBase) -> LayerConfig:
    return _config(layer.mode, layer.hidden_size, layer.bias, layer.bidirectional)


def _config(mode: str, hidden_size: int, bias: bool, bidirectional: bool) -> LayerConfig:
    return LayerConfig(_CELLS[mode], (1,), (hidden_size,), True, bias, 2 if bidirectional else 1)


_cached_config = lru_cache(maxsize=256)(_config)  # apart, since Dynamo warns of a cache
