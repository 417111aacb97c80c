"""Tables too short to hold a whole horizon in their validation and test rows."""

import numpy as np
import pandas as pd
import pytest

from cwt_ext.forecast import Forecaster, InputError, score


def months(rows, seed=0):
    steps = np.arange(rows)
    y = 100 + steps + 15 * np.sin(steps * np.pi / 6) + np.random.default_rng(seed).normal(size=rows)
    return pd.DataFrame({"y": y}, index=pd.date_range("2020-01-01", periods=rows, freq="MS"))


@pytest.mark.parametrize("rows", [36, 48, 60])
def test_a_few_years_of_months_give_the_next_year(rows):
    table = months(rows + 12)
    model = Forecaster(horizon=12).fit(table[:rows], "y")
    ahead = model.update(table[:rows], trial=False).predict(table[:rows])
    assert list(ahead["time"]) == list(table.index[rows:])
    np.testing.assert_allclose(ahead["forecast"], table["y"][rows:], atol=6)
    assert table["y"][rows:].between(*ahead[["lower_95", "upper_95"]].to_numpy().T).mean() > 0.9
    assert (ahead["upper_95"] - ahead["lower_95"]).mean() < 45


def test_it_is_back_tested_as_far_as_it_can_be_and_says_how_far(tmp_path):
    Forecaster(horizon=12).fit(months(36), "y").save(tmp_path)
    model = Forecaster.load(tmp_path)
    assert "after the first 8 could not be back-tested" in model.describe()["not_backtested"]
    result = model.backtest(months(36))
    assert list(result.groupby("step").size()) == [8, 7, 6, 5, 4, 3, 2, 1]
    assert result["time"].min() == months(36).index[28]
    assert not score(result)["loses_to"]


def test_the_test_rows_change_nothing_before_them():
    table = months(36)
    other = table.assign(y=table["y"].where(np.arange(36) < 28, 500.0))
    first, second = (Forecaster(horizon=12).fit(t, "y").predict(table[:28]) for t in (table, other))
    pd.testing.assert_frame_equal(first, second)


def test_many_short_series():
    table = pd.concat(months(36, seed).assign(item=f"item {seed}") for seed in range(3))
    model = Forecaster(horizon=12).fit(table, "y", series="item")
    assert len(model.backtest(table)) == 3 * 36
    assert len(model.predict(table)) == 3 * 12


@pytest.mark.parametrize(("rows", "settings"), [(20, {}), (36, {"model": "ridge"})])
def test_what_cannot_be_done_is_refused(rows, settings):
    with pytest.raises(InputError, match="too few rows"):
        Forecaster(horizon=12, **settings).fit(months(rows), "y")
