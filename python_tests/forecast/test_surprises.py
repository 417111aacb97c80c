"""Readings unlike any in the training rows, and tables too short to choose well on."""

import numpy as np
import pandas as pd
import pytest
from forecast_cases import plant, rmse, small
from scipy.signal import lfilter

from cwt_ext.forecast import Forecaster

EVENT = 1300


def steady(rows=1500):
    """`y` follows the time of day and a wandering `feed`; its best RMSE is about 0.7."""
    random = np.random.default_rng(0)
    feed = lfilter([0.4], [1, -0.9], random.normal(size=rows))
    y = 100 + 3 * np.sin(np.arange(rows) * np.pi / 12) + np.roll(feed, 2)
    index = pd.date_range("2021-03-01", periods=rows, freq="h", name="time")
    return pd.DataFrame({"y": y + 0.6 * random.normal(size=rows), "feed": 50 + feed}, index=index)


def changed(table, column, change):
    """From `EVENT` on, add `change`, a function of the rows since."""
    since = np.arange(len(table)) - EVENT
    return table.assign(**{column: table[column] + np.where(since >= 0, change(since), 0)})


def after_event(model, table, skip=0):
    """The back-test from the origins that have the event in their window, and a few more."""
    result = model.backtest(table)
    return result[result["origin"].between(*table.index[[EVENT + skip, EVENT + 100]])]


@pytest.fixture(scope="module", params=[pytest.param("cwtlstm", marks=pytest.mark.slow), "linear"])
def model(request):
    return small(48, 3, model=request.param, epochs=8, hidden=12).fit(steady(), "y")


@pytest.mark.slow
@pytest.mark.parametrize(("column", "size"), [("y", 8), ("y", -100), ("y", 1e4), ("feed", -50)])
def test_a_step_is_not_forecast_to_reverse(model, column, size):
    result = after_event(model, changed(steady(), column, lambda _: size))
    assert rmse(result) < 0.65 * rmse(result, "persistence")


@pytest.mark.parametrize("rows", [5, 20])
def test_nor_is_a_ramp(model, rows):
    table = changed(steady(), "y", lambda since: -80 * np.clip(since / rows, 0, 1))
    result = after_event(model, table)
    assert rmse(result) < 1.25 * rmse(result, "persistence")


def test_a_first_shutdown_is_not_forecast_below_zero(model):
    table = steady()
    table.iloc[EVENT:] = 0
    assert after_event(model, table, skip=2)[["forecast", "lower_95"]].min().tolist() == [0, 0]


@pytest.mark.slow
def test_a_meter_is_followed_through_its_reset():
    table = (steady()[["y"]] - 90).cumsum()
    table = changed(table, "y", lambda _: -table["y"].iloc[EVENT])
    result = after_event(small(48, 3).fit(table, "y"), table)
    assert rmse(result) < 0.2 * rmse(result, "persistence")


@pytest.mark.slow
def test_a_spike_in_the_training_rows_is_no_precedent_for_a_step():
    table = changed(steady(), "y", lambda _: 40)
    table.iloc[500, 0] += 40
    result = after_event(small(48, 3).fit(table, "y"), table, skip=2)
    assert rmse(result) < rmse(result, "persistence")


@pytest.mark.slow
@pytest.mark.parametrize("start", [1100, 1250])
def test_a_shutdown_spoils_neither_the_choices_nor_the_update(start):
    table = steady(1800)
    table.iloc[start : start + 30] -= [30, 15]
    known = table.iloc[:1500]
    model = small(48, 3).fit(known, "y")
    assert rmse(model.update(known).backtest(table)) < 0.75


@pytest.mark.slow
def test_a_series_that_grows_keeps_its_pattern():
    days = np.arange(1000)
    noise = 0.02 * np.random.default_rng(0).normal(size=1000)
    table = pd.DataFrame({"y": np.exp(days / 200) * (1 + 0.3 * np.sin(days * np.pi / 3.5) + noise)})
    result = small(28, 3).fit(table, "y").backtest(table)
    assert rmse(result) < 0.15 * rmse(result, "persistence")


@pytest.mark.slow
def test_a_record_move_of_a_leading_input_is_covered_and_believed_once_the_target_follows():
    random = np.random.default_rng(0)
    moves = random.normal(size=1500)
    moves[EVENT] = 3 * np.abs(moves).max()
    lead = moves.cumsum()
    table = pd.DataFrame({"y": np.r_[np.zeros(4), lead[:-4]], "lead": lead})
    table["y"] += 0.1 * random.normal(size=1500)
    model = small(24, 3).fit(table, "y")
    assert rmse(after_event(model, table, skip=4)) < 0.15
    before = after_event(model, table)[:12]
    assert before["actual"].between(before["lower_95"], before["upper_95"]).mean() > 0.9


@pytest.mark.slow
def test_short_random_walks_are_forecast_about_as_well_as_by_persistence():
    ratios = []
    for seed in range(12):
        walks = np.random.default_rng(seed).normal(size=(120, 3)).cumsum(axis=0)
        table = pd.DataFrame(walks, columns=["y", "a", "b"])
        result = small(None, 3, epochs=4).fit(table, "y").backtest(table)
        ratios.append(rmse(result) / rmse(result, "persistence"))
    assert np.mean(ratios) < 1.04


@pytest.mark.parametrize(("step", "season", "rows"), [("30min", 48, 3000), ("MS", 12, 60)])
def test_the_default_window_reaches_past_a_season(step, season, rows):
    described = Forecaster(model="persistence").fit(plant(rows, freq=step), "y").describe()
    assert described["window"] > described["season"] == season
