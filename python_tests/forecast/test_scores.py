"""Scores against values worked by hand."""

import json

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant, small

from cwt_ext.forecast import score


def backtest(**columns):
    return pd.DataFrame({"target": "y", "step": 1} | columns)


def test_a_worked_example():
    scores = score(
        backtest(
            actual=[2.0, 0, 4, 10],
            forecast=[3.0, 3, 4, 8],
            persistence=[1.0, 2, 4, 4],
            seasonal=[2.0, 0, 4, 9],
            lower_80=[2.0, 1, 3, 7],
            upper_80=[4.0, 5, 5, 9],
        )
    )
    assert scores["rmse"] == pytest.approx((14 / 4) ** 0.5)
    assert scores["mae"] == 1.5
    assert scores["mape"] == pytest.approx((50 + 0 + 20) / 3)
    assert scores["zero_actuals"] == 1
    assert scores["r2"] == pytest.approx(1 - 14 / 56)
    assert scores["direction"] == pytest.approx(2 / 3)
    assert scores["large_change_rmse"] == 2
    assert scores["coverage"] == {"80": 0.5}
    assert scores["baselines"]["persistence"]["rmse"] == pytest.approx((41 / 4) ** 0.5)
    assert scores["baselines"]["persistence"]["direction"] is None
    assert scores["loses_to"] == ["seasonal"]
    assert "loses to seasonal naive" in scores["verdict"]


def test_steps_and_targets_are_scored_apart():
    zeros = [0.0] * 4
    scores = score(
        backtest(
            target=["a", "a", "b", "b"],
            step=[1, 2, 1, 2],
            actual=[1.0, 2, 3, 4],
            forecast=[1.0, 1, 9, 9],
            persistence=zeros,
            seasonal=zeros,
        )
    )["targets"]
    assert [step["rmse"] for step in scores["a"]["steps"]] == [0, 1]
    assert [step["persistence"] for step in scores["b"]["steps"]] == [3, 4]
    assert (scores["a"]["loses_to"], scores["b"]["loses_to"]) == ([], ["persistence", "seasonal"])


def test_undefined_scores_are_null():
    zeros = [0.0, 0.0]
    scores = score(backtest(actual=zeros, forecast=zeros, persistence=zeros, seasonal=zeros))
    assert [scores[name] for name in ("mape", "r2", "direction", "large_change_rmse")] == [None] * 4
    assert "no better" in scores["verdict"]
    json.dumps(scores, allow_nan=False)


def test_simple_forecasts_against_pandas():
    table = plant(1500)
    table.iloc[[1100, 1268, 1300], 0] = np.nan
    result = small(horizon=30, model="persistence").fit(table, "y").backtest(table)
    y = table["y"]
    for step, days_back in ((3, 1), (30, 2)):
        rows = result[result["step"] == step].set_index("time")
        expected = {
            "mean": pd.Series(y[:1050].mean(), y.index),
            "seasonal_mean": pd.concat([y.shift(24 * (days_back + n)) for n in range(4)], axis=1),
            "weekly": y.ffill().shift(168),
            "weekly_mean": pd.concat([y.shift(168 * n) for n in range(1, 5)], axis=1),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(rows[name], pd.DataFrame(values).mean(axis=1)[rows.index])


def test_a_seasonal_mean_stays_within_its_series():
    table = fleet(150)
    result = small(model="persistence", split=(0.4, 0.1), season=24).fit(table, "y", series="site")
    first = result.backtest(table).query("series == 'south'").iloc[0]
    south = table[table["site"] == "south"]["y"].to_numpy()
    assert first["seasonal_mean"] == pytest.approx(south[[75 - 24, 75 - 48, 75 - 72]].mean())


def scored(table, target="y", **settings):
    return score(small(model="ridge", **settings).fit(table, target).backtest(table))


def test_white_noise_shows_no_skill():
    scores = scored(plant(2000).assign(y=50 + np.random.default_rng(1).normal(size=2000))[["y"]])
    assert scores["best_baseline"] == "mean"
    assert scores["rmse"] < 0.8 * scores["baselines"]["persistence"]["rmse"]
    assert "below" not in scores["verdict"]


def test_a_noisy_weekly_pattern_is_judged_against_the_four_week_mean():
    random = np.random.default_rng(0)
    y = np.tile(random.normal(size=168), 8) + random.normal(0, 0.5, 8 * 168)
    scores = scored(plant(len(y)).assign(y=y)[["y"]])
    assert scores["best_baseline"] == "weekly_mean"
    assert "the four-week mean" in scores["verdict"]


def test_a_soft_sensor_is_judged_against_a_forecast_that_does_not_read_its_target():
    random = np.random.default_rng(0)
    y = np.sin(np.arange(1500) / 15)
    scores = scored(pd.DataFrame({"y": y, "x": y + random.normal(0, 0.5, 1500)}), horizon=0)
    assert scores["baselines"]["persistence"]["rmse"] < scores["rmse"]
    assert (scores["best_baseline"], scores["loses_to"]) == ("mean", [])
    assert "below that of the mean" in scores["verdict"]


def errors(model, simple, **columns):
    time = np.arange(len(model))
    return backtest(
        origin=time, time=time + 1, actual=0.0, forecast=model, persistence=simple, **columns
    )


def test_a_gain_that_may_be_luck_is_not_claimed():
    model, simple = np.random.default_rng(0).normal(size=(2, 60))
    lucky = score(errors(0.93 * model / model.std(), simple / simple.std()))
    assert lucky["skill"] > 0.03 and lucky["significant"] is False
    assert "not clearly better" in lucky["verdict"] and "luck" in lucky["verdict"]
    assert "7% below" in score(errors(0.93 * simple, simple))["verdict"]


def test_the_verdict_gives_bias_and_coverage():
    verdict = score(errors([-1.0, -3], [5.0, 5], lower_95=[-2, -4], upper_95=[0, -2]))["verdict"]
    assert "2 too low" in verdict
    assert "95% interval held 50% of the readings, which is too few" in verdict


def test_pooling_hides_no_target_or_series_that_loses():
    ones = np.ones(50)
    large, tiny = errors(100 * ones, 900 * ones), errors(0.2 * ones, 0.1 * ones)
    scores = score(pd.concat([large.assign(target="MW"), tiny.assign(target="ppm")]))
    assert scores["rmse"] < scores["baselines"]["persistence"]["rmse"]
    assert (scores["loses_to"], scores["losing_targets"]) == (["persistence"], ["ppm"])
    assert "1 of 2 targets" in scores["verdict"] and "'ppm'" in scores["verdict"]

    scores = score(pd.concat([large.assign(series="city"), tiny.assign(series="village")]))
    assert scores["losing_series"] == ["village"]
    assert "on 1 of 2 series" in scores["verdict"]
