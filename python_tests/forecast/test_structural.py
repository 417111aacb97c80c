"""The structural forecast, against a Kalman filter and on series whose best error is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from dateutil.easter import easter
from forecast_cases import rmse

from cwt_ext.forecast import Forecaster
from cwt_ext.forecast.data.windows import WindowLayout, Windows
from cwt_ext.forecast.models.structural import (
    StructuralMixture,
    autocovariance,
    outliers,
    priority_sample,
    whitening,
)


def timed(values, step):
    return pd.DataFrame({"y": values}, pd.date_range("2001-01-01", periods=len(values), freq=step))


def forecast_of_one_candidate(y, origins, horizon, power):
    """Noise of variance 1, a random walk of 0.2, and an AR(1) term of 2 that lasts 5 rows."""
    layout = WindowLayout(1, horizon, 1, 1, 0, 0, 0, 0, context=len(y))
    column, first = torch.tensor(y, dtype=torch.float32)[:, None], torch.zeros(len(y), dtype=int)
    windows = Windows(layout, column, column, column, first, first, 0 * column, column**0)
    mixture = StructuralMixture(layout)
    candidate = torch.tensor([[np.exp(power), 1, 0.2, 2, 5, 1e-20, 1, 1e-20]]).log().float()
    mixture.load_state_dict(
        mixture.state_dict()
        | {"candidates": candidate, "log_counts": torch.zeros(1), "log_weights": torch.zeros(1)}
    )
    return mixture(windows, torch.tensor(origins))[..., 0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("logs", [False, True])
def test_a_candidate_forecasts_as_a_kalman_filter_does_from_any_length_of_history(logs):
    structural = pytest.importorskip("statsmodels.tsa.statespace.structural")
    y = 50 + np.random.default_rng(0).normal(size=60).cumsum()
    origins, phi = [0, 3, 20, 59], np.exp(-1 / 5)
    ours = forecast_of_one_candidate(y, origins, 6, power=-20 if logs else 20)
    for origin, forecast in zip(origins, ours, strict=True):
        seen = np.log(y[: origin + 1]) if logs else y[: origin + 1]
        model = structural.UnobservedComponents(
            np.r_[seen, [np.nan] * 6], "llevel", autoregressive=1, use_exact_diffuse=True
        )
        theirs = model.filter([1, 0.2, 2 * (1 - phi**2), phi]).forecasts[0, -6:]
        np.testing.assert_allclose(forecast, np.exp(theirs) if logs else theirs, rtol=1e-4)


def test_levinsons_recursion_inverts_the_cholesky_factor():
    candidates = 2 * torch.randn(20, 16, generator=torch.Generator().manual_seed(0))
    by_lag, rows = autocovariance(candidates, (4, 12), 50), torch.arange(50)
    covariance = (by_lag / by_lag[:, :1])[:, (rows[:, None] - rows).abs()]
    expected = torch.linalg.cholesky(covariance).inverse().float()
    torch.testing.assert_close(whitening(by_lag), expected, rtol=1e-3, atol=1e-3)


def test_a_sample_of_candidates_carries_the_weight_of_them_all():
    weights = torch.cat([torch.ones(2000), torch.tensor([300.0, 700.0])])
    sample, log_counts = priority_sample(weights.log(), 100)
    assert sample[:2].tolist() == [2001, 2000]
    assert not log_counts[:2].any()
    assert (weights[sample] * log_counts.exp()).sum() == pytest.approx(3000, rel=0.15)

    sample, log_counts = priority_sample(weights.log(), 5000)
    assert len(sample.unique()) == len(weights)
    assert not log_counts.any()


@pytest.mark.parametrize("rows", [60, 300])
def test_a_spike_is_an_outlier_and_a_step_is_not(rows):
    walk = torch.randn(rows, generator=torch.Generator().manual_seed(0)).cumsum(0)
    late = torch.arange(rows) - (rows - 10)
    values = torch.stack([walk + 30 * (late == 0), walk + 30 * (late >= 0)])
    spike, step = outliers(values, torch.eye(rows))
    assert 20 < spike[-10] < 30  # what lies within the limit is believed
    assert spike[late != 0].abs().max() < 3
    assert step[-8:].abs().max() < 1


@pytest.mark.slow
def test_a_holiday_does_not_pull_down_the_days_after_it():
    random = np.random.default_rng(0)
    usual = np.tile([100, 104, 103, 101, 96, 60, 50], 60) + random.normal(size=420).cumsum()
    holiday = random.random(420) < 0.04
    table = timed((usual + random.normal(size=420)) * np.where(holiday, 0.5, 1), "D")
    result = Forecaster(horizon=7, model="linear").fit(table, "y").backtest(table)
    assert rmse(result[~result["time"].isin(table.index[holiday])]) < 3.3  # 2.3 without holidays


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_growth_with_a_season_that_grows_too_is_followed_from_few_rows(seed):
    months, random = np.arange(120), np.random.default_rng(seed)
    truth = 100 * np.exp(0.015 * months + np.tile(random.normal(0, 0.2, 12), 10))
    table = timed(truth * np.exp(random.normal(0, 0.02, 120)), "MS")
    result = Forecaster(horizon=12, model="linear").fit(table, "y").backtest(table)
    assert rmse(result) < 0.032 * result["actual"].mean()  # the noise alone is 0.02
    assert (result["flags"] == "").mean() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("moving", ["working days", "Easter"])
def test_months_follow_the_days_that_move_between_them(moving):
    days = pd.date_range("2001", "2024-12-31")
    sundays = pd.to_datetime([easter(year) for year in days.year.unique()])
    holidays = sum(days.isin(sundays + pd.Timedelta(days=day)) for day in range(-3, 2))
    effect = days.day_of_week < 5 if moving == "working days" else holidays
    months = pd.Series(effect, days).resample("MS").sum()
    table = (100 + months + np.random.default_rng(0).normal(0, 0.2, len(months))).to_frame("y")
    with_them, without = (
        rmse(Forecaster(horizon=12, model="linear", calendar=on).fit(table, "y").backtest(table))
        for on in (True, False)
    )
    assert with_them < 0.9 * without


@pytest.mark.slow
def test_a_weekly_pattern_is_read_from_beyond_the_window():
    random = np.random.default_rng(0)
    week = random.normal(0, 3, 168) + np.repeat(random.normal(0, 3, 7), 24)
    table = timed(50 + np.tile(week, 14) + random.normal(size=14 * 168), "h")
    model = Forecaster(horizon=24, model="linear").fit(table, "y")
    assert model.describe()["window"] < 168 < model.describe()["context"]
    result = model.backtest(table)
    assert rmse(result) < 1.25  # the mean of four weeks scores 1.12, and last week 1.41
    assert (result["upper_80"] - result["lower_80"]).between(1.4, 6).all()  # 2.9 is exact

    then = result[result["origin"] == table.index[2100]]
    context = table.iloc[2101 - model.describe()["context"] : 2101]
    np.testing.assert_allclose(model.predict(context)["forecast"], then["forecast"], rtol=1e-4)

    # From the window alone the pattern is out of sight, and the interval says so.
    brief = model.predict(context.tail(model.describe()["window"]))
    assert (brief["upper_80"] - brief["lower_80"]).mean() > 7
    inside = then["actual"].to_numpy().clip(brief["lower_95"], brief["upper_95"])
    assert (inside == then["actual"].to_numpy()).mean() > 0.8


@pytest.mark.slow
def test_unlike_series_in_one_table_are_each_forecast_in_their_own_way():
    random = np.random.default_rng(0)
    kinds = {
        "walk": lambda: random.normal(size=100).cumsum(),
        "season": lambda: np.tile(random.normal(0, 4, 4), 25) + random.normal(size=100),
    }
    tables = [
        timed(k(), "QS").assign(id=f"{name}{n}") for name, k in kinds.items() for n in range(6)
    ]
    table = pd.concat(tables).reset_index()
    result = Forecaster(model="linear").fit(table, "y", series="id").backtest(table)
    for name in kinds:
        assert rmse(result[result["series"].str.startswith(name)]) < 1.15  # each has noise of 1
