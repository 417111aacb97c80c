"""The error of frozen layers beside their rivals', on random and on trained weights."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from statistics import mean

import runtimes
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from workloads import Workload

from cwt_ext import LSTM, freeze

SEEDS, STEPS, BATCH, INPUTS, UNITS = 3, 32, 32, 64, 128
SCALES = torch.logspace(-3, 3, INPUTS)
Case = tuple[nn.LSTM, Tensor]


def trained(inputs: nn.Module, outputs: int, loss: Callable, draw: Callable) -> Case:
    layer, head = LSTM(INPUTS, UNITS), nn.Linear(UNITS, outputs)
    optimiser = torch.optim.Adam(nn.ModuleList([inputs, layer, head]).parameters(), 0.01)
    for _ in range(300):
        x, y = draw()
        optimiser.zero_grad()
        loss(head(layer(inputs(x))[0]).flatten(0, 1), y.flatten(0, 1)).backward()
        optimiser.step()
    plain = nn.LSTM(INPUTS, UNITS)
    plain.load_state_dict(layer.state_dict())
    return plain, inputs(draw()[0]).detach()


def language_model() -> Case:
    text = torch.tensor([*inspect.getsource(nn.modules.rnn).encode()])

    def draw() -> tuple[Tensor, Tensor]:
        at = torch.randint(len(text) - STEPS - 1, (BATCH,)) + torch.arange(STEPS)[:, None]
        return text[at], text[at + 1]

    return trained(nn.Embedding(256, INPUTS), 256, cross_entropy, draw)


def sensor_model(scales: Tensor) -> Case:
    """Learns a moving sum of every eighth of its random walks."""

    def draw() -> tuple[Tensor, Tensor]:
        walks = torch.randn(STEPS, BATCH, INPUTS).cumsum(0) / STEPS**0.5
        return walks * scales, (walks + walks.roll(3, 0))[..., ::8].tanh()

    return trained(nn.Identity(), INPUTS // 8, mse_loss, draw)


def cases() -> Iterator[tuple[str, Case]]:
    noise = torch.randn(STEPS, BATCH, INPUTS)
    yield "random weights", (nn.LSTM(INPUTS, UNITS), noise)
    yield "random weights, inputs of 0.001 to 1,000", (nn.LSTM(INPUTS, UNITS), noise * SCALES)
    yield "trained on text", language_model()
    layer, input = sensor_model(torch.ones(INPUTS))
    yield "trained on sensors", (layer, input)
    folded = copy.deepcopy(layer)
    folded.weight_ih_l0.data /= SCALES
    yield "the same, rescaled to inputs of 0.001 to 1,000", (folded, input * SCALES)
    yield "trained on raw sensors of 0.03 to 30", sensor_model(SCALES.sqrt())


@torch.no_grad()
def errors(layer: nn.LSTM, input: Tensor) -> dict[str, float]:
    workload = Workload("precision", STEPS, BATCH, INPUTS, UNITS)
    outputs = {
        "bfloat16": freeze(layer, torch.bfloat16)(input)[0],
        "torch bfloat16": copy.deepcopy(layer).bfloat16()(input.bfloat16())[0],
        "int8": freeze(layer, torch.int8)(input)[0],
        "torch int8": torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))(input)[0],
        "onnxruntime int8": runtimes.STEPS["onnxruntime"](workload, layer, input, torch.int8)()[0],
    }
    exact = layer(input)[0]
    return {
        name: float((torch.as_tensor(output) - exact).norm() / exact.norm())
        for name, output in outputs.items()
    }


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows: dict[str, list[dict[str, float]]] = {}
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        for name, case in cases():
            rows.setdefault(name, []).append(errors(*case))
    columns = [*rows[name][0]]
    print("| Model |", " | ".join(columns), "|\n|---|" + "---:|" * len(columns))
    for name, runs in rows.items():
        cells = [f"{mean(run[column] for run in runs):.2%}" for column in columns]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
