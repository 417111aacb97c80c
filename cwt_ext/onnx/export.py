"""Export to ONNX, with standard operators only and the length and batch free."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from cwt_ext._torch_compat import pytree
from cwt_ext.nn.base import ClockworkBase
from cwt_ext.nn.clockwork import CWTLSTM, ClockworkRNN

_OPSET = 18
_BARE_FORWARDS = (CWTLSTM.forward, ClockworkRNN.forward)  # a subclass with its own is a model


def export_onnx(module: nn.Module, path: str | os.PathLike[str], example: Any = None) -> None:
    """Write `module`, as it behaves in eval mode, to an ONNX file.

    A bare clockwork layer needs no example. Its graph maps `input` to `output`, `h_n`, `c_n` and
    `clock_n`, and takes `h0`, `c0` and `clock` as optional further inputs, for streaming.

    Any other model, or a layer that aligns at the end, needs `example`: a tensor, or a tuple of
    its arguments. Every dimension of the example stays free unless the model fixes it. The first
    input is named `input` and the first output `output`.
    """
    if isinstance(path, Tensor | tuple):  # the order of torch.onnx.export
        raise TypeError("export_onnx takes the path before the example")
    try:
        from cwt_ext.onnx import lowering
    except ImportError as error:
        raise ImportError(
            'export_onnx needs onnx and onnxscript: pip install ".[onnx]" in a clone of cwt-ext'
        ) from error

    modes = [(part, part.training) for part in module.modules()]
    options = {
        "dynamo": True,
        "opset_version": _OPSET,
        "verbose": False,
        "custom_translation_table": {torch.ops.cwt_ext.layer.default: lowering.layer},
    }
    try:
        if isinstance(module, ClockworkBase) and _streams(module):
            program = _export_layer(module, options)
        else:
            program = _export_model(module, example, options)
    finally:
        for part, training in modes:
            part.training = training
    program.save(path)


def _streams(layer: ClockworkBase) -> bool:
    return type(layer).forward in _BARE_FORWARDS and layer.align == "start"


def _export_model(model: nn.Module, example: Any, options: dict[str, Any]) -> Any:
    if example is None:
        raise ValueError(f"export_onnx needs an example input to trace {type(model).__name__}")
    arguments = example if isinstance(example, tuple) else (example,)
    free = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(arguments):
        if isinstance(leaf, Tensor) and leaf.dim():
            free[leaf] = [Dim.AUTO] * leaf.dim()
    return torch.onnx.export(
        model.eval(),
        arguments,
        dynamic_shapes=free.dynamic_shapes(model, arguments),
        input_names=["input"],
        output_names=["output"],
        **options,
    )


def _export_layer(layer: ClockworkBase, options: dict[str, Any]) -> Any:
    from onnxscript import ir

    like = layer.all_weights[0][0]
    parts = "hc" if isinstance(layer, CWTLSTM) else "h"
    shape = (len(layer.all_weights), 1, layer.hidden_size)
    defaults = {f"{part}0": like.new_zeros(shape) for part in parts} | {
        "clock": torch.tensor(0, device="cpu")
    }
    free = ("batch", "steps") if layer.batch_first else ("steps", "batch")
    program: Any = torch.onnx.export(
        _Streaming(layer).eval(),
        (like.new_zeros(3, 2, layer.input_size), list(defaults.values())),
        dynamic_shapes=(dict(enumerate(free)), [{} for _ in defaults]),
        input_names=["input", *defaults],
        output_names=["output", *(f"{part}_n" for part in parts), "clock_n"],
        **options,
    )
    # In ONNX, an input that has an initializer is optional.
    graph = program.model.graph
    for value in graph.inputs[1:]:
        value.const_value = ir.tensor(defaults[value.name].cpu(), name=value.name)
        graph.register_initializer(value)
        if value.name != "clock":
            value.shape = ir.Shape([shape[0], "state_batch", shape[2]])
    return program


class _Streaming(nn.Module):
    """A layer whose state and clock are plain inputs and outputs. One row of state serves all."""

    def __init__(self, layer: ClockworkBase) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, input: Tensor, carried: Sequence[Tensor]) -> tuple[Tensor, ...]:
        *state, clock = carried
        batch, steps = input.shape[:2] if self.layer.batch_first else input.shape[1::-1]
        state = [part.expand(-1, batch, -1) for part in state]
        if isinstance(self.layer, CWTLSTM):
            output, final = self.layer(input, state, clock=clock)
        else:
            output, *final = self.layer(input, *state, clock=clock)
        return output, *final, clock + steps
