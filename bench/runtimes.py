"""Rivals that run a layer's ONNX export: onnxruntime, and OpenVINO where it is installed."""

import tempfile
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from workloads import Workload

Step = Callable[[], list[Any]]


@cache
def openvino_dtypes() -> list[torch.dtype]:
    if find_spec("openvino") is None:
        return []
    abilities = import_module("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return [torch.float32, *[torch.bfloat16] * ("BF16" in abilities)]


def _export(
    workload: Workload, layer: nn.Module, input: Tensor, dtype: torch.dtype | None
) -> tuple[bytes, dict[str, Any]]:
    """Return the model, and what to feed it."""
    tensors = {"input": input}
    if workload.streaming:
        tensors["h0"], tensors["c0"] = torch.zeros(2, 1, workload.batch, workload.hidden)
    example = (input, (tensors["h0"], tensors["c0"])) if workload.streaming else (input,)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "layer.onnx")
        torch.onnx.export(layer, example, path, input_names=list(tensors), dynamo=False)
        if dtype == torch.int8:
            quantize_dynamic(path, path)
        return path.read_bytes(), {name: tensor.numpy() for name, tensor in tensors.items()}


def _onnxruntime_step(
    workload: Workload, layer: nn.Module, input: Tensor, dtype: torch.dtype | None
) -> Step:
    model, feed = _export(workload, layer, input, dtype)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options)

    def step() -> list[Any]:
        output, *state = session.run(None, feed)
        if workload.streaming:
            feed["h0"], feed["c0"] = state
        return [output]

    return step


def _openvino_step(
    workload: Workload, layer: nn.Module, input: Tensor, dtype: torch.dtype | None
) -> Step:
    model, feed = _export(workload, layer, input, None)
    core = import_module("openvino").Core()
    options = {
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # which would pin the other contenders' main thread too
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()

    def step() -> list[Any]:
        results = request.infer(feed, share_inputs=True, share_outputs=not workload.streaming)
        if workload.streaming:
            feed["h0"], feed["c0"] = results[1], results[2]
        return [results[0]]

    return step


STEPS = {"onnxruntime": _onnxruntime_step, "openvino": _openvino_step}
