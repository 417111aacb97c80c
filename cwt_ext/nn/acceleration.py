"""Put the recurrent layers of an existing model on the kernels."""

import copyreg
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from cwt_ext.nn.dense import GRU, LSTM, RNN, DenseBase

_Module = TypeVar("_Module", bound=nn.Module)

_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def accelerate(module: _Module) -> _Module:
    """Run every `nn.LSTM`, `nn.GRU` and `nn.RNN` in `module` on the kernels, and return `module`.

    Only the layers' classes change, so parameters, hooks, optimisers and state dicts stay valid.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, got {type(module).__name__}")
    for layer in module.modules():
        if not isinstance(layer, tuple(_OURS)) or isinstance(layer, DenseBase):
            continue
        kind: type = type(layer)
        if parametrize.is_parametrized(layer):
            # Parametrizations live in a class of their own, which must stay outermost.
            layer.__class__ = type(kind.__name__, (_accelerated(*kind.__bases__),), {**vars(kind)})
        else:
            layer.__class__ = _accelerated(kind)
    return module


@cache
def _accelerated(kind: type) -> type:
    """Slip our layer in between `kind` and torch's, where its `super().forward` will find it."""
    if kind in _OURS:
        return _OURS[kind]
    ours = next(ours for theirs, ours in _OURS.items() if issubclass(kind, theirs))

    def reduce(layer: nn.Module, protocol: int) -> Any:
        # A class that is made at run time has no name to be pickled under.
        made = super(accelerated, layer).__reduce_ex__(max(protocol, 2))
        is_usual = made[:2] == (copyreg.__newobj__, (accelerated,))  # type: ignore[attr-defined]
        return (_new_accelerated, (kind,), *made[2:]) if is_usual else made

    members = {"__module__": kind.__module__, "__reduce_ex__": reduce, "torch_class": kind}
    accelerated: Any = type(kind.__name__, (kind, ours), members)
    return accelerated


def _new_accelerated(kind: type) -> Any:
    return object.__new__(_accelerated(kind))
