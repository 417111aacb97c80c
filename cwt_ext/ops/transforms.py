"""Reading a tensor's values or storage from inside `torch.func` transforms, which hide both."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cwt_ext._torch_compat import in_func_transform

_Found = TypeVar("_Found")


def read_plain(read: Callable[[Tensor], _Found], tensor: Tensor) -> _Found:
    """Call `read` on the plain tensor, which under `vmap` holds the whole batch."""
    if not in_func_transform():
        return read(tensor.resolve_neg())  # which also unwraps a tensor that outlived its transform
    found = []
    _Visit.apply(lambda plain: found.append(read(plain)), tensor.detach())
    return found[0]


class _Visit(torch.autograd.Function):
    """Each transform unwraps the arguments of a Function before it passes the call on."""

    @staticmethod
    def forward(visit: Callable[[Tensor], None], tensor: Tensor) -> None:
        visit(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[None, None]:
        return _Visit.apply(*arguments), None
