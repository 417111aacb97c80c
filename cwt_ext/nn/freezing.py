"""A copy of a model for inference on the CPU."""

from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cwt_ext._torch_compat import pytree
from cwt_ext.nn.acceleration import accelerate
from cwt_ext.nn.base import ClockworkBase
from cwt_ext.nn.dense import DenseBase
from cwt_ext.ops.frozen import DTYPES, FrozenStack

_Module = TypeVar("_Module", bound=nn.Module)


def freeze(module: _Module, dtype: torch.dtype | None = None) -> _Module:
    """Return a copy of `module` for inference, whose recurrent layers pack their weights once.

    `dtype` is the precision of those layers' products: `torch.float32` (the default),
    `torch.bfloat16` or `torch.int8`. The copy takes and returns float32 in any case.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, got {type(module).__name__}")
    dtype = torch.float32 if dtype is None else dtype
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    for name, parameter in module.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(
                f"freeze needs a model on the CPU, but {name} is on {parameter.device}"
            )

    with torch.no_grad():
        copy = accelerate(deepcopy(module, _computed_tensors(module)))
        copy.float().eval().requires_grad_(False)
    for layer in copy.modules():
        if isinstance(layer, (ClockworkBase, DenseBase)) and not layer.proj_size:
            if layer._frozen is None:
                layer.register_load_state_dict_post_hook(_pack_again)
            layer._frozen = FrozenStack(dtype)
    return copy


def _computed_tensors(module: nn.Module) -> dict[int, Any]:
    """Copies of what `deepcopy` refuses, such as a pruned weight or a state kept between calls."""
    values = pytree.tree_leaves([vars(part) for part in module.modules()])
    computed = [value for value in values if isinstance(value, Tensor) and not value.is_leaf]
    return {id(tensor): tensor.detach().clone() for tensor in computed}


def _pack_again(layer: Any, _: Any) -> None:
    layer._frozen = FrozenStack(layer._frozen.dtype)
