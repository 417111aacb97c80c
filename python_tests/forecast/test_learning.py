"""The optimiser and the ridge solver, against torch's and scikit-learn's."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import plant, rmse, small

from cwt_ext.forecast import Settings
from cwt_ext.forecast.models.network import closing_clock
from cwt_ext.forecast.models.structural import StructuralMixture
from cwt_ext.forecast.training import loop


class Regression:
    def __init__(self):
        torch.manual_seed(0)
        self.network = torch.nn.Linear(3, 1)
        self.x, self.y = torch.randn(200, 3), 5 * torch.randn(200, 1)

    def loss(self, origins):
        return (self.network(self.x[origins]) - self.y[origins]).square().sum()

    validation_loss = loss


def test_training_is_torchs_adamw_with_clipping_and_averaging():
    ours, origins = Regression(), torch.arange(200)
    theirs = copy.deepcopy(ours)
    settings = Settings(epochs=2, batch_size=7, lr=0.01, weight_decay=0.3, clip=2.0)
    loop.train(ours, origins, None, settings)

    parameters = list(theirs.network.parameters())
    optimiser = torch.optim.AdamW(parameters, 0.01, (0.9, 0.99), weight_decay=0.3)
    averaged, step = 0, 0
    for epoch in (1, 2):
        batches = loop.epoch_order(origins, settings, epoch).split(7)
        for batch in batches:
            optimiser.zero_grad()
            (theirs.loss(batch) / len(batch)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 2.0)
            optimiser.step()
            step += 1
            share = max(1 / (2 * len(batches)), 3 / (step + 2))
            averaged += share * (torch.nn.utils.parameters_to_vector(parameters) - averaged)
    result = torch.nn.utils.parameters_to_vector(ours.network.parameters())
    torch.testing.assert_close(result, averaged)


def test_training_stops_early_and_keeps_the_best_epoch():
    objective, validation = Regression(), torch.arange(20, 200)
    settings = Settings(epochs=50, patience=3, batch_size=4, lr=0.01)
    history = loop.train(objective, torch.arange(20), validation, settings)
    losses = [epoch.validation_loss for epoch in history]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 50
    assert objective.loss(validation).item() / 180 == pytest.approx(min(losses))


def test_an_epoch_visits_each_window_once_in_a_new_order():
    origins = torch.arange(5000) * 2
    first, second = (loop.epoch_order(origins, Settings(), epoch) for epoch in (1, 2))
    assert torch.equal(first.sort().values, origins)
    assert not torch.equal(first, second)


def test_the_linear_path_is_ridge_regression_on_all_rows_before_the_test(monkeypatch):
    ridge = pytest.importorskip("sklearn.linear_model").Ridge
    table = plant(freq=None)[["y"]]
    monkeypatch.setattr(StructuralMixture, "choose", lambda *_: None)
    model = small(window=30, model="linear").fit(table, "y")
    choice = model.describe()["choices"]["main"]["own_window"]
    assert choice["features"] == ["recent", "older"]

    windows = np.lib.stride_tricks.sliding_window_view(table["y"].to_numpy(), 31)
    x, y = windows[:, :29] - windows[:, 29:30], windows[:, 30] - windows[:, 29]
    x = x / np.linalg.norm(x[:450], axis=0)
    theirs = ridge(choice["penalty"], fit_intercept=False).fit(x[:450], y[:450])
    expected = theirs.predict(x[450:]) + windows[450:, 29]
    np.testing.assert_allclose(model.backtest(table)["forecast"], expected, rtol=1e-5)


@pytest.mark.parametrize("window", [1, 7, 10, 48])
@pytest.mark.slow
def test_every_group_fires_on_a_windows_last_step(window):
    assert all((closing_clock((1, 4, 6), window) + window) % p == 0 for p in (1, 4, 6))
    model = small(window, periods=(1, 4, 6), epochs=1).fit(plant(), "y").fitted.model
    assert model.network.encoders[0](torch.randn(window, 2, model.inputs)).all()


@pytest.mark.slow
def test_every_step_learns_a_late_answer_to_a_known_input():
    """No line fits the square, and the window ends before the inputs that matter."""
    plan = pd.Series(np.random.default_rng(0).normal(size=3000))
    table = pd.DataFrame({"plan": plan, "y": plan.ewm(alpha=0.28).mean() ** 2})
    model = small(horizon=20, epochs=6, batch_size=64).fit(table, "y", known="plan")
    errors = model.backtest(table).groupby("step")[["forecast", "actual"]].apply(rmse)
    assert errors.max() < 0.4 * table["y"].std()


@pytest.mark.slow
def test_networks_that_win_a_short_validation_by_luck_cost_little():
    """The linear path is all that a random walk needs."""
    ratios = []
    for seed in range(6):
        table = pd.DataFrame({"y": np.random.default_rng(seed).normal(0.1, size=400).cumsum()})
        models = (
            small(horizon=6, hidden=16, epochs=8, model=name) for name in ("cwtlstm", "linear")
        )
        blend, linear = (rmse(model.fit(table, "y").backtest(table)) for model in models)
        ratios.append(blend / linear)
    assert max(ratios) < 1.1
