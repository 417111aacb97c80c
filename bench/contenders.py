"""Our layer and its rivals, set up for one workload and checked against one another."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import runtimes
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from workloads import DENSE, Clockwork, Workload

from cwt_ext import CWTLSTM, GRU, ClockworkRNN, freeze

Step = Callable[[], list[Tensor]]


class Contender(NamedTuple):
    name: str
    clockwork: Clockwork = DENSE
    dtype: torch.dtype | None = None  # in place of the workload's

    def __str__(self) -> str:
        return f"{self.name} {str(self.dtype or self.clockwork).removeprefix('torch.')}"


TORCH, ONNXRUNTIME = Contender("torch"), Contender("onnxruntime")
TORCH_FLOAT32 = Contender("torch", dtype=torch.float32)
PRECISIONS = (torch.float32, torch.bfloat16, torch.int8)
_TORCH_LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN}
_TOLERANCES = {torch.bfloat16: 0.05, torch.int8: 0.6}  # without VNNI, onnxruntime's sums saturate
_BACKENDS = {"native": "native", "cascade": "stock", "reference": "reference"}


def contenders(workload: Workload) -> list[Contender]:
    if workload.frozen:
        return _serving_contenders()
    if workload.autocast:
        ours = [Contender("native", clockwork) for clockwork in workload.clockworks]
        return [
            TORCH_FLOAT32,
            *[TORCH] * _has_bfloat16(),
            *ours,
            Contender("native", dtype=torch.float32),
        ]
    found = [TORCH]
    if not (workload.training or workload.packed) and workload.dtype == torch.float32:
        found.append(ONNXRUNTIME)
    found += [Contender("native", clockwork) for clockwork in workload.clockworks]
    found += [Contender("cascade", clockwork) for clockwork in workload.clockworks[1:]]
    if workload.table == "main" and workload.steps * workload.hidden < 5000:
        found.append(Contender("reference", workload.clockworks[1]))
    return found


def _serving_contenders() -> list[Contender]:
    """Rivals enter in bfloat16 only where they have a kernel for it."""
    float32, bfloat16, int8 = PRECISIONS
    dtypes = {
        "torch": [float32, int8, *[bfloat16] * _has_bfloat16()],
        "onnxruntime": [float32, int8],
        "openvino": runtimes.openvino_dtypes(),
        "frozen": PRECISIONS,
    }
    return [Contender(name, dtype=dtype) for name in dtypes for dtype in dtypes[name]]


def _has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


#: Each contender's relative error in its output, against the first with the same periods.
ERRORS: dict[tuple[Workload, Contender], float] = {}


@lru_cache(maxsize=1)
def checked_steps(workload: Workload) -> dict[Contender, Step]:
    """One call of each contender. Those with the same periods must give the same results."""
    steps = {contender: _step(workload, contender) for contender in contenders(workload)}
    usual = torch.bfloat16 if workload.autocast else workload.dtype
    expected: dict[Clockwork, list[Tensor]] = {}
    for contender, step in steps.items():
        torch.manual_seed(0)  # for dropout
        results = [torch.as_tensor(result) for result in step()]
        pairs = zip(results, expected.setdefault(contender.clockwork, results), strict=True)
        errors = [(ours - theirs).norm() / theirs.norm().clamp(1e-30) for ours, theirs in pairs]
        tolerance = _TOLERANCES.get(contender.dtype or usual, 1e-4)
        assert all(error <= tolerance for error in errors), f"{contender} disagrees"
        ERRORS[workload, contender] = errors[0].item()
    return steps


def build_layer(workload: Workload, contender: Contender) -> nn.Module:
    """Every contender draws the same weights."""
    torch.manual_seed(0)
    sizes = workload.inputs, workload.hidden, workload.layers
    options: dict[str, Any] = {
        "batch_first": workload.batch_first,
        "dropout": workload.dropout,
        "bidirectional": workload.bidirectional,
        "dtype": workload.dtype,
    }
    if contender.name not in _BACKENDS:
        return _TORCH_LAYERS[workload.cell](*sizes, **options)
    if workload.cell == "gru":
        return GRU(*sizes, **options)
    options |= {"periods": contender.clockwork.periods, "backend": _BACKENDS[contender.name]}
    if workload.cell == "lstm":
        return CWTLSTM(*sizes, **options, dormant=contender.clockwork.dormant)
    return ClockworkRNN(*sizes, **options)


def _step(workload: Workload, contender: Contender) -> Step:
    layer = build_layer(workload, contender)
    sizes = workload.steps, workload.batch
    shape = *(reversed(sizes) if workload.batch_first else sizes), workload.inputs
    input: Any = torch.randn(shape, dtype=workload.dtype)
    if workload.packed:
        lengths = torch.randint(1, workload.steps + 1, (workload.batch,))
        input = pack_padded_sequence(input, lengths, enforce_sorted=False)
    if contender.name in runtimes.STEPS:
        return runtimes.STEPS[contender.name](workload, layer, input, contender.dtype)
    if contender.name == "frozen":
        layer = freeze(layer, contender.dtype)
    elif contender.dtype == torch.int8:
        with warnings.catch_warnings(action="ignore"):
            layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]
    elif contender.dtype == torch.bfloat16:
        layer, input = layer.bfloat16(), input.bfloat16()
    if workload.compiled and contender.name == "native":  # Dynamo refuses nn.LSTM
        torch.compiler.reset()
        layer.compile(fullgraph=True)
    if workload.training:
        return _training_step(workload, layer, input, workload.autocast and not contender.dtype)
    return _inference_step(workload, layer, input)


def _data(sequence: Tensor | PackedSequence) -> Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def _inference_step(workload: Workload, layer: nn.Module, input: Any) -> Step:
    """The caller turns gradients off, as a serving loop would, outside the timing."""
    state = None

    def step() -> list[Tensor]:
        nonlocal state
        output, final = layer(input, state)
        state = final if workload.streaming else None
        return [_data(output)]

    return step


def _training_step(workload: Workload, layer: nn.Module, input: Any, autocast: bool) -> Step:
    leaves = [*layer.parameters()]
    if workload.input_gradient:
        leaves.append(_data(input).requires_grad_())
    width = workload.hidden * (1 + workload.bidirectional)
    upstream = torch.randn(*_data(input).shape[:-1], width, dtype=workload.dtype)
    if workload.last_step_loss:
        upstream[:-1] = 0
    forward: Callable[[Any], Any] = layer
    if autocast:
        forward, upstream = torch.autocast("cpu")(layer), upstream.bfloat16()

    def step() -> list[Tensor]:
        output = _data(forward(input)[0])
        return [output, *torch.autograd.grad(output, leaves, upstream)]

    return step
