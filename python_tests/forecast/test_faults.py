"""The input check: a forecast is right, or its interval and its flags say that it may not be."""

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant, rmse, small
from scipy.signal import lfilter

from cwt_ext.forecast import ForecastWarning, InputError

EVENT = 1300


def lagged(step=0.0, real=True, rows=1500, seed=0):
    """`y` follows `u` three rows later. `u` steps at `EVENT`, really or only on its gauge."""
    random = np.random.default_rng(seed)
    u = lfilter([0.3], [1, -0.9], random.normal(size=rows))
    read = u + step * (np.arange(rows) >= EVENT)
    y = 100 + 2 * np.r_[np.zeros(3), (read if real else u)[:-3]] + 0.05 * random.normal(size=rows)
    index = pd.date_range("2024-01-01", periods=rows, freq="min", name="time")
    return pd.DataFrame({"y": y, "u": 50 + read}, index=index)


def held(rows, actual=None):
    actual = rows["actual"] if actual is None else np.asarray(actual)
    return ((rows["lower_95"] <= actual) & (actual <= rows["upper_95"])).mean()


def during(result, table, rows):
    return result[result["origin"].isin(table.index[EVENT : EVENT + rows])]


def flagged(model, *tables, match=None):
    with pytest.warns(ForecastWarning, match=match) as raised:
        frame = model.predict(*tables)
    assert len(raised) == 1
    assert raised[0].filename == __file__
    return frame


@pytest.fixture(
    scope="module",
    params=[
        "linear",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("ridge", "cwtlstm")),
    ],
)
def model(request):
    return small(12, 3, model=request.param).fit(lagged(), "y")


@pytest.mark.filterwarnings("error")
def test_ordinary_rows_are_not_flagged(model):
    assert (model.backtest(lagged(rows=4000))["flags"] != "").mean() < 0.005
    assert list(model.predict(lagged())["flags"]) == [""] * 3


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 8, -20])
@pytest.mark.parametrize("real", [True, False])
def test_a_step_in_an_input_is_covered_whether_it_is_real_or_not(model, step, real):
    tables = [lagged(step, real, seed=seed) for seed in range(1, 7)]
    result = pd.concat(during(model.backtest(table), table, 10) for table in tables)
    assert held(result) > 0.9
    assert result["flags"].str.contains(":u").all()


def test_a_dead_input_does_not_drag_the_forecast_along(model):
    table = lagged(rows=3000)
    table.iloc[EVENT:, 1] = 0
    result = during(model.backtest(table), table, 1500)
    assert result["forecast"].between(table["y"].min(), table["y"].max()).all()
    assert held(result) > 0.9
    assert set(result["flags"].iloc[-1].split(";")) >= {"out_of_range:u", "frozen:u"}


@pytest.mark.parametrize("inside", [48.5, 51.5])
def test_noise_that_falls_inside_the_range_is_no_more_use_than_a_gap(model, inside):
    noisy, gap = lagged(), lagged()
    noisy.iloc[EVENT : EVENT + 60, 1] = np.tile([80, 20, inside], 20)
    gap.iloc[EVENT : EVENT + 60, 1] = np.nan
    rows, expected = (
        during(model.backtest(table), table, 60).iloc[3 * 12 :] for table in (noisy, gap)
    )
    np.testing.assert_allclose(rows["forecast"], expected["forecast"], atol=1e-3)
    assert rows["flags"].str.contains(":u").all()
    assert held(rows) > 0.9


def test_an_input_in_another_unit_is_refused_by_name(model):
    with pytest.raises(InputError, match=r"'u'.*another unit"):
        model.predict(lagged().assign(u=lambda t: 1000 * t["u"]))


@pytest.mark.parametrize("step", [4, 8])
def test_an_input_known_ahead_is_believed(step):
    model, table = small(12, 3, model="linear").fit(lagged(), "y", known="u"), lagged(step)
    assert rmse(during(model.backtest(table), table, 100)) < 0.3


def test_a_known_input_that_comes_in_another_unit_is_covered():
    table = plant()
    model = small(12, 2, model="linear").fit(table, "y", known="plan")
    ahead = flagged(model, table[:550], table[550:][["plan"]] + 273, match="'plan'")
    assert held(ahead, table["y"][550:552]) == 1


def test_a_valid_range_applies_to_coming_values():
    table = plant()
    model = small(12, 2, model="linear").fit(table, "y", known="plan", valid={"plan": (-9, 9)})
    with pytest.raises(InputError, match="'plan' is known ahead"):
        model.predict(table[:550], table[550:][["plan"]].assign(plan=999.0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::cwt_ext.errors.ForecastWarning")
@pytest.mark.parametrize("name", ["linear", "persistence"])
@pytest.mark.parametrize("fault", ["missing", "frozen"])
def test_the_interval_grows_with_the_age_of_the_last_real_reading(name, fault):
    y = 100 + lfilter([1], [1, -0.97], np.random.default_rng(0).normal(size=9000))
    clean = pd.DataFrame({"y": y, "other": np.cos(np.arange(9000) ** 2)})
    model = small(24, model=name, split=(1200, 400)).fit(clean, "y")
    age = np.where(np.arange(9000) > 2000, np.arange(9000) % 70, 0)
    broken = clean.assign(y=clean["y"].mask((age > 0) & (age <= 40)))
    broken = broken.ffill() if fault == "frozen" else broken
    widths = []
    for rows in (0, 8, 40):
        origins = np.arange(2100 + rows, 8900, 140)
        ahead = pd.concat(model.predict(broken[origin - 50 : origin + 1]) for origin in origins)
        assert held(ahead, y[origins + 1]) > 0.87
        assert not rows or ahead["flags"].str.contains(f"{fault}:y").all()
        widths.append((ahead["upper_95"] - ahead["lower_95"]).mean())
    # This process moves in 1, 9 and 41 steps by amounts in the ratio 1 : 2.85 : 4.9.
    np.testing.assert_allclose(np.divide(widths, widths[0]), [1, 2.85, 4.9], rtol=0.2)


@pytest.mark.slow
def test_a_target_that_drops_dead_is_still_covered():
    clean = plant(1500).assign(y=lambda t: t["y"] - 17)
    model = small(24, 3, model="linear").fit(clean, "y")
    table = clean.copy()
    table.iloc[EVENT:, 0] = 0
    result = during(model.backtest(table), table, 150)[15:]
    assert held(result, clean["y"][result["time"]]) > 0.9


def test_a_value_at_which_a_sensor_often_rests_is_not_frozen():
    table = plant(1500).assign(y=lambda t: (t["y"] - 21).clip(lower=0))
    model = small(model="linear").fit(table, "y")
    assert (model.backtest(table)["flags"] == "").all()
    table.iloc[-100:, 0] = 0
    assert flagged(model, table, match="stuck")["flags"].item() == "frozen:y"


def test_a_soft_sensor_is_flagged_row_by_row():
    table = plant()
    model = small(horizon=0, model="linear").fit(table, "y")
    table.iloc[550:560, 2] = 99
    result = flagged(model, table.drop(columns="y"), match="'plan'").set_index("time")
    assert set(result["flags"][: table.index[549]]) == {""}
    assert result["flags"][table.index[550:560]].str.contains("out_of_range:plan").all()
    assert result["forecast"].between(10, 30).all()
    assert held(result[table.index[550] :], table["y"][550:]) > 0.9


def test_labels_ignore_letter_case_and_a_new_one_may_be_any():
    table = plant().assign(mode=lambda t: np.where(t.pop("plan") > 0, "full", "idle"))
    table["y"] = 10 + 90 * (table["mode"] == "full") + 0.1 * table["y"]
    model = small(12, 2, model="linear").fit(table, "y", known="mode")

    def future(label):
        return table[550:][["mode"]].assign(mode=label)

    pd.testing.assert_frame_equal(
        *(model.predict(table[:550], future(m)) for m in ("full", "Full"))
    )
    ahead = flagged(model, table[:550], future("boost"), match="'mode'.*'boost'")
    assert held(ahead, 12) == held(ahead, 102) == 1
    assert set(ahead["flags"]) == {"new_label:mode"}


def test_times_that_never_have_a_reading_get_no_forecast():
    table = plant(24 * 70)[["y"]]
    times = table.index
    shop = table[(times.hour >= 7) & (times.hour <= 17) & (times.day_of_week < 6)]
    model = small(24, 48, model="seasonal").fit(shop, "y")
    ahead = model.predict(shop)  # from Saturday evening
    assert list(ahead["time"]) == list(pd.date_range("2021-05-10 07:00", periods=11, freq="h"))


def test_readings_lost_by_chance_close_no_time():
    table = plant(24 * 35)
    table["y"] = table["y"].mask(np.random.default_rng(0).random(len(table)) < 0.5)
    assert not small(model="persistence").fit(table, "y").fitted.schema.targets[0].closed


def test_an_old_origin_is_stale():
    model = small(horizon=24, model="seasonal", origin_time="23:00").fit(plant(1200), "y")
    assert set(model.predict(plant(1203))["flags"]) == {""}
    assert set(flagged(model, plant(1199))["flags"]) == {"stale:y"}
    sites = small(model="persistence").fit(fleet(), "y")
    assert list(flagged(sites, fleet()[:-5])["flags"]) == ["", "stale:y"]


@pytest.mark.parametrize(("valid", "lowest"), [(None, 0), ({"y": (-1, 4)}, -1)])
def test_forecasts_and_intervals_stay_within_bounds(valid, lowest):
    table = plant().assign(y=lambda t: (t["y"] - 18).clip(0.01, 4))
    result = small(horizon=3, model="linear").fit(table, "y", valid=valid).backtest(table)
    assert result["lower_95"].min() == lowest
    assert (result["upper_95"].max() == 4) == bool(valid)


def test_a_target_that_has_gone_negative_is_followed():
    table = plant().assign(y=lambda t: t["y"] - 12)
    model = small(model="persistence").fit(table, "y")
    table.iloc[-3:, 0] = [1.0, -0.5, -2.0]
    assert model.predict(table)["forecast"].item() == -2


def test_a_meter_is_not_forecast_to_fall():
    table = (plant()[["y"]] - 20).clip(lower=0).cumsum()
    result = small(24, 6, model="linear").fit(table, "y").backtest(table)
    assert (result["lower_95"] >= result["persistence"]).all()
    assert (result.groupby("origin")["forecast"].diff().dropna() >= 0).all()
