"""Intervals keep their coverage as the errors change."""

import numpy as np
import pandas as pd
import pytest
from forecast_cases import plant, small


def held(result, level):
    return result["actual"].between(result[f"lower_{level}"], result[f"upper_{level}"]).mean()


def walk_that_starts_to_trend(rows=3000):
    """Its errors grow threefold after the validation rows, though its changes hardly do."""
    random = np.random.default_rng(0)
    signs = np.where(random.random(rows) < np.where(np.arange(rows) < 1000, 0.5, 0.95), 1, -1)
    return pd.DataFrame({"y": (signs * random.uniform(0.5, 1.5, rows)).cumsum()})


def test_coverage_recovers_when_the_errors_grow():
    table = walk_that_starts_to_trend()
    model = small(24, 8, model="persistence", split=(500, 500)).fit(table, "y")
    result = model.backtest(table)
    assert held(result, 80) == pytest.approx(0.8, abs=0.05)
    assert held(result, 95) == pytest.approx(0.95, abs=0.03)
    model.fitted.calibration.rate[...] = 0
    assert held(model.backtest(table), 80) < 0.5


@pytest.mark.filterwarnings("ignore:.*outside the training range")
def test_a_forecast_has_the_interval_that_the_back_test_gave_it():
    table = walk_that_starts_to_trend()
    model = small(24, 8, model="persistence", split=(500, 500)).fit(table, "y")
    result = model.backtest(table)
    for origin, tolerance in {1500: 1e-7, 2900: 0.15}.items():  # it replays 512 origins at most
        then, now = result[result["origin"] == origin], model.predict(table[: origin + 1])
        for end in ("lower_95", "upper_80"):
            widths = (each[end] - each["forecast"] for each in (now, then))
            np.testing.assert_allclose(*widths, rtol=tolerance)


@pytest.mark.parametrize("wanders", [False, True])
def test_a_soft_sensors_interval_allows_for_a_bias_that_has_wandered(wanders):
    """The bias happens to be nil in the validation rows."""
    x, noise = np.random.default_rng(0).normal(size=(2, 4000))
    bias = np.repeat([1, -1, 1, 0, -1, 1, -1, 0, 1, -1], 400) * wanders
    table = pd.DataFrame({"x": x, "y": 5 * x + noise + bias})
    result = small(1, 0, model="linear").fit(table, "y").backtest(table)
    assert 0.76 < held(result, 80) < 0.9  # 0.6 on the validation errors alone


def test_a_soft_sensors_interval_does_not_read_its_target():
    table = plant()
    model = small(horizon=0, model="linear").fit(table, "y")
    shifted = model.backtest(table.assign(y=table["y"] + 5))
    np.testing.assert_array_equal(shifted["upper_80"], model.backtest(table)["upper_80"])
