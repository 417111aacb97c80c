"""Each kind of task, on tables where the reachable error is known."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import fleet, plant, rmse, small

from cwt_ext.forecast import Forecaster, InputError, score, simulate_grate_cooler
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.tables import as_table


@pytest.mark.slow
def test_past_inputs_and_inputs_known_ahead_each_remove_their_share_of_the_error():
    table = plant(2000)

    def error(**roles):
        return rmse(small().fit(table, "y", **roles).backtest(table))

    assert error(drop="lead") == pytest.approx(np.sqrt(2), rel=0.12)
    assert error() == pytest.approx(1, rel=0.12)
    assert error(known="plan") == pytest.approx(0.1, rel=0.25)


@pytest.mark.slow
def test_the_networks_learn_what_no_linear_model_can():
    random = np.random.default_rng(0)
    x = random.normal(size=2500)
    table = pd.DataFrame({"x": x, "y": np.abs(np.roll(x, 1)) + 0.05 * random.normal(size=2500)})
    linear = rmse(small(4, model="linear").fit(table, "y").backtest(table))
    for bare in ({}, {"linear": False, "members": 1}):
        model = small(4, hidden=24, epochs=12, lr=0.01, **bare).fit(table, "y")
        assert rmse(model.backtest(table)) < 0.4 * linear


@pytest.mark.slow
def test_a_trend_is_followed_far_past_the_training_range():
    steps = np.arange(1000)
    noise = np.random.default_rng(0).normal(0, 0.3, 1000)
    table = pd.DataFrame({"y": 1e6 + 0.5 * steps + 4 * np.sin(steps * np.pi / 6) + noise})
    assert rmse(small(24, 6).fit(table, "y").backtest(table)) < 0.45


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_is_forecast_as_well_as_by_persistence(seed):
    walks = np.random.default_rng(seed).normal(size=(1500, 3)).cumsum(axis=0)
    table = pd.DataFrame(walks, columns=["y", "a", "b"])
    result = small(24, 4).fit(table, "y").backtest(table)
    assert rmse(result) < 1.05 * rmse(result, "persistence")


@pytest.mark.slow
def test_many_targets_keep_their_own_units():
    table = plant().assign(big=lambda t: 1e5 - 1e3 * t["y"])
    result = small(horizon=2).fit(table, ["big", "y"], known="plan").backtest(table)
    errors = {name: scores["rmse"] for name, scores in score(result)["targets"].items()}
    assert errors["y"] < 0.2
    assert errors["big"] == pytest.approx(1e3 * errors["y"], rel=0.1)


def test_known_inputs_come_from_trailing_rows_or_a_second_table():
    table = plant()
    model = small(horizon=2).fit(table, "y", known="plan")
    history, future = table.iloc[:550], table.iloc[550:560][["plan"]]

    given = model.predict(history, future)
    np.testing.assert_allclose(given["forecast"], table["y"].iloc[550:552], atol=0.5)
    pd.testing.assert_frame_equal(model.predict(pd.concat([history, future])), given)
    with pytest.raises(InputError, match=f"'plan'.* for {table.index[550]}"):
        model.predict(history)
    with pytest.raises(InputError, match=f"'plan'.* for {table.index[551]}"):
        model.predict(history, future.iloc[:1])


@pytest.mark.slow
def test_text_known_ahead_is_used():
    table = plant()
    table["shift"] = np.where(table.pop("plan") > 0, "day", "night")
    table["y"] = 10.0 * (table["shift"] == "day") + 0.01 * table["y"]
    model = small(horizon=2).fit(table, "y", known="shift")
    future = pd.DataFrame({"shift": ["night", "day"]}, index=table.index[550:552])
    np.testing.assert_allclose(
        model.predict(table[:550], future)["forecast"], [0.2, 10.2], atol=0.3
    )


def test_one_model_serves_many_series():
    table = fleet()
    model = small(horizon=2).fit(table, "y", series="site")
    errors = model.backtest(table).groupby("series", observed=True).apply(rmse)
    assert errors["north"] < 1.3
    assert errors["south"] < 130

    newcomer = (90 * plant(400, 5)).assign(site="east").reset_index()
    ahead = model.predict(pd.concat([table, newcomer])).groupby("series", observed=True)
    assert dict(ahead.size()) == {"east": 2, "north": 2, "south": 2}
    assert 1300 < ahead["forecast"].mean()["east"] < 2300


def test_series_that_start_at_different_times_are_cut_at_one_time():
    table = fleet().query("site == 'north' or time >= '2021-03-06'")
    result = small(model="linear").fit(table, "y", series="site").backtest(table)
    assert set(result.groupby("series", observed=True)["time"].min()) == {plant().index[320]}


def test_a_soft_sensor_never_reads_its_target():
    table = plant()
    model = small(horizon=0).fit(table, "y")
    result = model.backtest(table)
    assert rmse(result) < 0.2
    assert (result["origin"] == result["time"]).all()

    estimates = model.predict(table.drop(columns="y"))
    assert list(estimates["time"]) == list(table.index[11:])
    np.testing.assert_allclose(estimates["forecast"][-120:], result["forecast"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("calendar", [True, False])
def test_forecasts_from_a_fixed_local_time_across_a_clock_change(calendar):
    table = plant(1500, start="2021-02-01").tz_localize("UTC").tz_convert("Europe/Berlin")
    model = small(horizon=6, origin_time="5:00", calendar=calendar).fit(table, "y")
    origins = model.backtest(table)["origin"]
    assert set(origins.dt.hour) == {5}
    assert origins.nunique() == 13
    assert set(model.predict(table)["origin"]) == {origins.max()}


def test_resampling_is_remembered():
    table = plant(1800, freq="20min")
    model = small(model="persistence").fit(table, "y", resample="1h")
    assert model.predict(table)["forecast"].item() == pytest.approx(table["y"][-3:].mean())


def test_no_window_reaches_across_a_long_gap():
    table = plant()
    table.iloc[100:102] = np.nan
    table.iloc[200:230] = np.nan
    model = small(model="persistence", max_gap=3).fit(table, "y")
    data = Dataset(as_table(table), model.fitted.schema, torch.device("cpu"))

    learnt = set(data.fit_to_learn_from(data.origins(np.arange(600) < 420)))
    assert set(range(11, 419)) - learnt == {99, 100, *range(199, 230)}
    window = data.windows.gather(torch.tensor([233])).past[:, 0, 0]
    assert torch.equal(window, data.windows.targets[[230] * 9 + [231, 232, 233], 0])


def test_awkward_columns_are_encoded_or_left_out():
    table = plant().assign(
        row=np.arange(600),
        fixed=7.0,
        empty=np.nan,
        valve=lambda t: t["plan"] > 0,
        state=lambda t: np.where(t["lead"] > 0, "high", "low"),
        remark=[f"note {n}" for n in range(600)],
        spike=np.where(np.arange(600) == 550, 1e30, 0),
    )
    table.iloc[560, 1] = 1e300
    model = small().fit(table, "y")
    described = model.describe()
    assert set(described["left_out"]) == {"row", "fixed", "empty", "remark", "spike"}
    assert described["columns"]["past"] == ["lead", "plan", "state", "valve"]
    assert np.isfinite(model.backtest(table)["forecast"]).all()


def test_a_target_that_is_flat_until_a_spike():
    table = plant().assign(y=np.where(np.arange(600) == 550, 900.0, 5.0))
    result = small().fit(table, "y", keep=[900]).backtest(table)
    np.testing.assert_allclose(result["forecast"], result["persistence"], atol=1e-3)


def test_a_target_that_rests_at_zero_is_not_forecast_below_it():
    table = plant().assign(y=lambda t: (t["y"] - 20).clip(lower=0))
    result = small(horizon=3).fit(table, "y").backtest(table)
    assert result[["forecast", "lower_95"]].min().tolist() == [0, 0]


@pytest.mark.slow
def test_updating_learns_from_the_newest_rows():
    table = plant(1500)
    table.iloc[700:, 0] += 3 * table["lead"].shift(2).iloc[700:]
    model = small(split=(500, 100)).fit(table.iloc[:1300], "y", known="plan")
    before = rmse(model.backtest(table).iloc[-200:])
    assert rmse(model.update(table.iloc[:1300]).backtest(table)) < 0.7 * before


def test_a_short_monthly_series_works_with_defaults():
    months = np.arange(72)
    table = pd.DataFrame(
        {"y": 100 + months + 10 * np.sin(months * np.pi / 6)},
        index=pd.date_range("2015-01-31", periods=72, freq="ME"),
    )
    model = Forecaster(horizon=3, epochs=2).fit(table, "y")
    assert model.describe()["season"] == 12
    ahead = model.predict(table)
    assert list(ahead["time"]) == list(pd.date_range("2021-01-31", periods=3, freq="ME"))
    np.testing.assert_allclose(ahead["forecast"], [172, 178, 182.66], atol=0.5)


def test_the_simulated_cooler_is_repeatable_and_physical():
    table = simulate_grate_cooler(2000)
    assert table.equals(simulate_grate_cooler(2000))
    assert table["secondary_air_temp"].between(700, table["clinker_temp"]).all()
    assert table["secondary_air_temp"].corr(table["fan_flow"].shift(5)) < -0.2


@pytest.mark.parametrize(
    ("settings", "roles", "message"),
    [
        ({}, {"target": "leed"}, "no column 'leed'.*did you mean 'lead'"),
        ({}, {"target": "y,lead"}, "repeat the option"),
        ({}, {"target": []}, "at least one target"),
        ({}, {"target": "y", "known": "y"}, "both a target and known ahead"),
        ({}, {"target": "y", "drop": "z"}, "no column 'z'"),
        ({"window": 500}, {"target": "y"}, "too few rows.*`window`"),
        ({"horizon": 110, "split": (420, 60)}, {"target": "y"}, "60 validation rows"),
        ({"split": "70,10,20"}, {"target": "y"}, "for shares write 0.7,0.1,0.2"),
        ({}, {"target": "LEAD"}, "did you mean 'lead'"),
        ({"horizon": 0}, {"target": "y", "drop": ["lead", "plan"]}, "none is usable"),
        ({"origin_time": "05:30"}, {"target": "y"}, "origin_time 05:30"),
        ({"lr": 1e30}, {"target": "y"}, "not finite in epoch 1.*`lr`"),
        ({"device": "abacus"}, {"target": "y"}, "device 'abacus'"),
    ],
)
def test_mistakes_name_their_cause(settings, roles, message):
    with pytest.raises(InputError, match=message):
        small(**settings).fit(plant(), **roles)


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 0},
        {"horizon": -1},
        {"horizon": 1.5},
        {"hidden": 10**9},
        {"periods": "1,0"},
        {"periods": "1,x"},
        {"periods": ()},
        {"lr": float("nan")},
        {"intervals": (80,)},
        {"dormant": "sleep"},
        {"model": "oracle"},
        {"origin_time": "25:00"},
    ],
)
def test_bad_settings_are_refused_at_once(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Forecaster(**settings)


@pytest.mark.parametrize(("weekend", "cycles"), [(0, ["day"]), (-2, ["day", "week"])])
def test_the_weekday_is_an_input_only_where_it_matters(weekend, cycles):
    table = plant(2000)
    table["y"] += weekend * (table.index.day_of_week >= 5)
    assert small(model="persistence").fit(table, "y").describe()["calendar"] == cycles


@pytest.mark.slow
@pytest.mark.parametrize("column", ["y", "lead"])
def test_a_glitch_in_the_training_rows_does_not_decide_the_fit(column):
    table = plant(1500)
    table.loc[table.index[[200, 700]], column] = 5432.1
    assert rmse(small().fit(table, "y", known="plan").backtest(table)) < 0.13


@pytest.mark.slow
@pytest.mark.parametrize("column", ["y", "lead"])
def test_a_level_that_moves_for_good_in_the_test_rows_is_followed(column):
    table = plant(1500)
    table.loc[table.index[1220:], column] += 5
    model = small().fit(table, "y", known="plan")
    assert "level" in model.describe()["choices"]["linear"]["main"]["all_columns"]["features"]
    settled = model.backtest(table).iloc[40:]
    assert rmse(settled) < 0.5 * rmse(settled, "persistence")


@pytest.mark.slow
@pytest.mark.parametrize("every", [4, 15])
def test_a_target_that_is_read_only_now_and_then(every):
    table = plant(4000)
    table["y"] = table["y"].where(np.arange(4000) % every == 0)
    assert rmse(small(horizon=2).fit(table, "y", known="plan").backtest(table)) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_any_small_task_gives_finite_ordered_forecasts_or_a_clear_refusal(seed, tmp_path):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    table = plant(pick(40, 150, 400), seed, pick("h", "D", "B", "MS", "7min", None))
    table = table.mask(random.random(table.shape) < pick(0, 0.05, 0.6)) * pick(1e-9, 1, 1e12)
    series = pick(None, "site")
    if series:
        table = pd.concat([table.assign(site="a"), table.iloc[10:].assign(site="b")])
    targets, horizon = pick(["y"], ["y", "lead"]), pick(0, 1, 3)
    model = small(pick(None, 1, 2, 9), horizon, members=pick(1, 3), linear=pick(True, True, False))
    try:
        model.fit(table, targets, series=series, drop=pick([], ["plan"]))
    except InputError as error:
        assert re.search("too few rows|none is usable|see `split`", str(error))
        return
    model.save(tmp_path)
    score(model.backtest(table))
    for result in (model.backtest(table), Forecaster.load(tmp_path).update(table).predict(table)):
        ordered = result[["lower_95", "lower_80", "forecast", "upper_80", "upper_95"]].to_numpy()
        assert np.isfinite(ordered).all()
        assert (np.diff(ordered) >= 0).all()
