"""Every private name of torch's that the package uses, each with the reason why."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
from torch import Tensor

# Nothing public says whether a `torch.func` transform or a dispatch mode is active.
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad

# `torch.export` and `torch.func` flatten only the types that are registered here.
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The file through which torch's OpenMP runtime is found.
TORCH_LIBRARY: str = torch._C.__file__

dispatch_modes = _len_torch_dispatch_stack
is_tracing = torch._C._is_tracing  # `torch.jit.is_tracing`, in a third of the time
in_func_transform = _are_functorch_transforms_active

# torch's export guide prescribes these two, and gives them no other name.
check_size = torch._check
assert_async = torch._assert_async


def cudnn_rnn_uses_tf32() -> bool:
    """`torch.backends.cudnn.rnn.fp32_precision`, which in some versions a submodule hides."""
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends on `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_symbolic(tensor: Tensor) -> bool:
    """Whether a tracer made `tensor`, or `functionalize` did. No public test exists for either."""
    return isinstance(tensor, FakeTensor) or torch._is_functional_tensor(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether `tensor` is autograd's zeros without storage, which have no public mark."""
    return tensor._is_zerotensor()


def is_batched_gradient(tensor: Tensor) -> bool:
    """Whether `tensor` comes from `is_grads_batched=True`, whose vmap is not `torch.func`'s."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def evaluated_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo and so take seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would import Dynamo even where nothing is compiled."""
    disabled = torch._disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        # Disabling takes microseconds, and nothing public says whether Dynamo is watching frames.
        watched = torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None
        return (disabled if watched else function)(*arguments)

    return call


def dynamo_traces_rnns() -> bool:
    """Whether Dynamo is tracing, and has been told to enter torch's recurrent layers."""
    return torch.compiler.is_dynamo_compiling() and torch._dynamo.config.allow_rnn


@cache
def has_amx() -> bool:
    """Whether the processor has Intel's matrix tiles. torch 2.11 has no public test."""
    return torch.cpu._is_amx_tile_supported()


def rnn_weights(layer: torch.nn.RNNBase) -> list[Any]:
    """The weights that torch's own `forward` would read. Its check of them takes microseconds."""
    weights, parameters = layer._flat_weights, layer._parameters
    if not all(map(is_, weights, map(parameters.get, layer._flat_weights_names))):
        layer._update_flat_weights()
    return layer._flat_weights


#: A module's own parameters by name. `named_parameters` takes microseconds.
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = attrgetter("_parameters")


def before_next_call(module: torch.nn.Module, action: Callable[[], None]) -> None:
    """Run `action` once, when `module` is next called. TorchScript would compile a public hook."""
    module._compiled_call_impl = partial(_act_and_call, module, action, module._compiled_call_impl)


# Not a closure, so that the module can be copied and pickled meanwhile.
def _act_and_call(
    module: Any, action: Any, compiled: Any, /, *arguments: Any, **options: Any
) -> Any:
    module._compiled_call_impl = compiled
    action()
    return module(*arguments, **options)


def state_dict_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """A module's entry in the metadata. The public way to it is a hook, which old pickles lack."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


def was_written(tensor: Tensor) -> bool:
    """Whether `tensor` was changed in place since it was made."""
    return tensor._version > 0


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """The dispatcher turns autograd off in an operator's body, and `enable_grad` does not help."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        yield
