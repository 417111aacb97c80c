"""Other people's libraries, each unchanged but for `accelerate`: the same results, and how soon.

    pip install . -r bench/libraries.txt   # in an environment of its own
    python bench/libraries.py [NAME ...]

Each program trains from a seed and returns its predictions.
`prepare` is `accelerate`, or does nothing. Sizes are the libraries' defaults, or their tutorials'.
"""

import contextlib
import io
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import nn

from cwt_ext import _cpu, accelerate

Prepare = Callable[[Any], Any]

TURNS = 5
TOLERANCE = 1e-3  # of the predictions' largest value, after training has compounded the rounding
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def hourly(series: int, rows: int) -> pd.DataFrame:
    hours, noise = np.arange(rows), np.random.default_rng(0).normal(size=(series, rows))
    values = np.sin(hours * np.pi / 12 + np.arange(series)[:, None]) + 0.1 * noise
    return pd.DataFrame(
        {
            "unique_id": np.repeat(np.arange(series), rows).astype(str),
            "ds": np.tile(pd.date_range("2024-01-01", periods=rows, freq="h"), series),
            "step": np.tile(hours, series),
            "y": values.ravel().astype("float32"),
        }
    )


def darts(prepare: Prepare, cell: str) -> Any:
    from darts import TimeSeries
    from darts.models import RNNModel
    from pytorch_lightning.callbacks import LambdaCallback

    # darts builds its network inside `fit`, so a callback is the first to see it.
    callback = LambdaCallback(setup=lambda trainer, module, stage: prepare(module))
    model = RNNModel(
        48,
        cell,
        hidden_dim=64,
        training_length=72,
        n_epochs=1,
        random_state=0,
        pl_trainer_kwargs=QUIET | {"callbacks": [callback]},
    )
    model.fit(TimeSeries.from_dataframe(hourly(1, 1500), "ds", "y"))
    return model.predict(24).values()


def neuralforecast(prepare: Prepare, cell: str, recurrent: bool) -> Any:
    from neuralforecast import NeuralForecast, models

    model = getattr(models, cell)(h=24, input_size=48, recurrent=recurrent, max_steps=4, **QUIET)
    forecaster = NeuralForecast([prepare(model)], freq="h")
    forecaster.fit(hourly(8, 300).drop(columns="step"))
    return forecaster.predict()[cell].to_numpy()


def pytorch_forecasting(prepare: Prepare, model_name: str) -> Any:
    import lightning
    import pytorch_forecasting as pf

    rows = pf.TimeSeriesDataSet(
        hourly(4, 300),
        "step",
        "y",
        ["unique_id"],
        max_encoder_length=48,
        max_prediction_length=12,
        time_varying_unknown_reals=["y"],
    )
    model = getattr(pf, model_name).from_dataset(rows, hidden_size=64)
    trainer = lightning.Trainer(max_steps=8, enable_checkpointing=False, **QUIET)
    trainer.fit(prepare(model), rows.to_dataloader(batch_size=64))
    last = pf.TimeSeriesDataSet.from_dataset(rows, hourly(4, 300), predict=True)
    return model.predict(last, trainer_kwargs=dict(QUIET))


def sb3_contrib(prepare: Prepare) -> Any:
    from sb3_contrib import RecurrentPPO

    agent = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_epochs=2, seed=0)
    prepare(agent.policy)
    agent.learn(256)
    return agent.rollout_buffer.values


def transformers(prepare: Prepare) -> Any:
    from transformers import BertConfig, BertModel, BertPreTrainedModel

    class Tagger(BertPreTrainedModel):
        """A two-layer BERT under a bidirectional LSTM, as taggers have."""

        def __init__(self, config: BertConfig) -> None:
            super().__init__(config)
            self.bert = BertModel(config, add_pooling_layer=False)
            self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
            self.head = nn.Linear(512, 9)
            self.post_init()

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.head(self.lstm(self.bert(tokens).last_hidden_state)[0])

    BertModel(
        BertConfig(
            vocab_size=1000,
            hidden_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=512,
        )
    ).save_pretrained("bert")
    model = prepare(Tagger.from_pretrained("bert")).train()
    optimiser, tokens = torch.optim.AdamW(model.parameters(), 1e-4), torch.randint(1000, (16, 64))
    for _ in range(4):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, tokens % 9).backward()
        optimiser.step()
    return model.eval()(tokens).detach()


def lightning(prepare: Prepare) -> Any:
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.lstm, self.head = nn.LSTM(8, 128, batch_first=True), nn.Linear(128, 1)

        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, Any]:
            output, state = self.lstm(x)
            return self.head(output), state

        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            return nn.functional.mse_loss(self(x)[0], x.cumsum(1)[..., :1])

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    model = prepare(Regressor())
    batches = torch.utils.data.DataLoader(torch.randn(640, 96, 8), 32)
    trainer = lightning.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(model, batches)
    return torch.cat([output for output, _ in trainer.predict(model, batches)])


CASES: dict[str, Callable[[Prepare], Any]] = {
    "darts, RNNModel with LSTM": partial(darts, cell="LSTM"),
    "darts, RNNModel with GRU": partial(darts, cell="GRU"),
    "neuralforecast, LSTM": partial(neuralforecast, cell="LSTM", recurrent=False),
    "neuralforecast, recurrent GRU": partial(neuralforecast, cell="GRU", recurrent=True),
    "neuralforecast, recurrent LSTM": partial(neuralforecast, cell="LSTM", recurrent=True),
    "pytorch-forecasting, DeepAR": partial(pytorch_forecasting, model_name="DeepAR"),
    "pytorch-forecasting, TFT": partial(
        pytorch_forecasting, model_name="TemporalFusionTransformer"
    ),
    "sb3-contrib, RecurrentPPO": sb3_contrib,
    "transformers, BERT and LSTM": transformers,
    "Lightning, LSTM": lightning,
}


def timed(case: Callable[[Prepare], Any], prepare: Prepare) -> tuple[float, np.ndarray]:
    torch.manual_seed(0)
    np.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        predictions = np.asarray(case(prepare))
    return time.perf_counter() - start, predictions


def main(names: list[str]) -> int:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Program | As it is, s | Accelerated, s | Gain | Difference |")
    print("| --- | ---: | ---: | ---: | ---: |")
    failures = 0
    for name, case in CASES.items():
        if names and not any(part in name for part in names):
            continue
        with mock.patch.object(_cpu, "forward", wraps=_cpu.forward) as kernels:
            timed(case, accelerate)  # imports and first uses
        name += "" if kernels.called else " (left to torch)"
        turns = [[timed(case, way) for way in (lambda m: m, accelerate)] for _ in range(TURNS)]
        before, after = (statistics.median(turn[way][0] for turn in turns) for way in (0, 1))
        (_, expected), (_, actual) = turns[0]
        difference = np.abs(actual - expected).max() / np.abs(expected).max()
        failures += not difference <= TOLERANCE
        print(
            f"| {name} | {before:.2f} | {after:.2f} | {before / after:.2f}× | {difference:.0e} |",
            flush=True,
        )
    return failures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(sys.argv[1:]))
