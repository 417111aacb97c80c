"""`predict` on the tables that a running plant gives it."""

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant, small

from cwt_ext.forecast import InputError, score
from cwt_ext.tables import as_table


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cwt_ext.errors.ForecastWarning")
@pytest.mark.parametrize("model", ["cwtlstm", "seasonal"])
def test_it_agrees_with_the_back_test_around_gaps(model):
    table = plant(1000)
    table["mode"] = np.where(table["plan"] > 0, "run", "idle")
    table = table.mask(np.random.default_rng(0).random(table.shape) < 0.05)
    table.loc[table.index[805:900], ["lead", "mode"]] = np.nan
    table.loc[table.index[850:890], "y"] = np.nan
    forecaster = small(model=model).fit(table, "y")
    then = forecaster.backtest(table).iloc[::3]
    now = pd.concat(forecaster.predict(table.loc[:origin]) for origin in then["origin"])
    np.testing.assert_allclose(now[["forecast", "upper_95"]], then[["forecast", "upper_95"]], 1e-5)


@pytest.mark.parametrize("read_first", [False, True])
def test_half_a_day_is_not_taken_for_a_daily_mean(read_first):
    table = plant(24 * 100)
    model = small(model="persistence").fit(table, "y", resample="1D")
    morning = as_table(table[:-18], resample="1D").frame if read_first else table[:-18]
    with pytest.warns(UserWarning, match="is not over"):
        ahead = model.predict(morning)
    assert ahead["time"].item() == table.index[-24]
    assert ahead["forecast"].item() == pytest.approx(table["y"][-48:-24].mean())
    assert model.predict(table)["origin"].item() == table.index[-24]


def test_a_series_that_is_too_short_does_not_hold_up_the_others():
    model = small(model="linear").fit(fleet(), "y")
    recent = plant(400)[-5:].assign(site="new").reset_index()
    with pytest.warns(UserWarning, match="series 'new' has 5"):
        ahead = model.predict(pd.concat([fleet(), recent]))
    pd.testing.assert_frame_equal(ahead, model.predict(fleet()))
    with pytest.raises(InputError, match="series 'new' has 5"):
        model.predict(recent)


def test_future_values_without_a_series_column_serve_every_series():
    model = small(horizon=2, model="linear").fit(fleet(), "y", known="plan")
    future = plant(402)[["plan"]][400:]
    each = pd.concat([future.assign(site="north"), future.assign(site="south")])
    pd.testing.assert_frame_equal(model.predict(fleet(), future), model.predict(fleet(), each))
    with pytest.raises(InputError, match="series 'south' has no value"):
        model.predict(fleet(), each[:2])
    with pytest.raises(InputError, match="offsets from UTC"):
        model.predict(fleet(), future.tz_localize("UTC"))


def test_without_times_future_values_start_at_the_next_step():
    table = plant(freq=None)
    model = small(horizon=2, model="linear").fit(table, "y", known="plan", drop=None)
    ahead = model.predict(table[:550], table[550:][["plan"]].reset_index(drop=True))
    np.testing.assert_allclose(ahead["forecast"], table["y"][550:552], atol=0.5)
    with pytest.raises(InputError, match="result of backtest"):
        score(ahead)


@pytest.mark.filterwarnings("error")
def test_a_dead_sensor_or_a_wild_reading_comes_with_a_warning():
    table = plant()
    table["lab"] = table["plan"][5::30]
    model = small(model="linear").fit(table, "y")
    model.predict(table[:-7])
    with pytest.warns(UserWarning, match="'lead': no recent reading"):
        model.predict(table.assign(lead=table["lead"][:-20]))
    table.loc[table.index[-2], "y"] = 54321
    with pytest.warns(UserWarning, match="'y': moved further") as raised:
        model.predict(table)
    assert raised[0].filename == __file__
