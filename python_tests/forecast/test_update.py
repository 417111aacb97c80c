"""`update` never leaves a model worse."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant, rmse, small

from cwt_ext.forecast import Forecaster, InputError

TABLE = plant(2600)


@pytest.fixture(scope="module")
def fitted():
    return small(model="linear", horizon=2).fit(TABLE[:1500], "y", known="plan")


@pytest.fixture
def model(fitted):
    return deepcopy(fitted)


def later(model, table=TABLE):
    return model.backtest(table)[-800:].reset_index(drop=True)


@pytest.mark.parametrize("rows", [5, 24, 170])
def test_recent_rows_alone_leave_good_weights_as_they_are(model, rows):
    before = later(model)
    model.update(TABLE[1500 : 1500 + rows])
    pd.testing.assert_series_equal(later(model)["forecast"], before["forecast"])
    assert model.describe()["last_update"]["new_rows"] == rows
    assert model.backtest(TABLE)["time"].min() == TABLE.index[1500 + rows]


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 1500])
def test_a_new_regime_is_learnt_with_or_without_the_history(model, start):
    table = TABLE.copy()
    table.iloc[1300:, 0] += table["plan"].iloc[1300:]
    before = rmse(later(model, table))
    assert rmse(later(model.update(table[start:2100]), table)) < (0.3 if start else 0.8) * before


def test_weights_that_fail_their_trial_are_not_kept(model):
    table = TABLE[:2100].copy()
    table.iloc[:1200, 0] -= table["plan"].iloc[:1200]  # the history has been exported wrongly
    before = rmse(later(model))
    assert rmse(later(model.update(table))) == pytest.approx(before)
    assert "did worse" in model.describe()["last_update"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [-40, np.linspace(20, 30, 100)])
@pytest.mark.parametrize("start", [1700, 2000])
def test_a_faulty_input_is_not_learnt_from(model, fault, start):
    table = TABLE[:2100].copy()
    table.iloc[start : start + 100, 1] = fault
    before = rmse(later(model))
    assert rmse(later(model.update(table, trial=False))) < 1.05 * before
    assert (model.backtest(TABLE.assign(lead=25 + TABLE["lead"]))["flags"] != "").all()


def test_an_input_that_has_moved_for_good_becomes_ordinary(model):
    table = TABLE.copy()
    table.iloc[1600:, 1] += 20
    assert (later(model, table)["flags"] != "").all()
    assert (later(model.update(table[:2100], trial=False), table)["flags"] == "").all()


@pytest.mark.slow
def test_daily_updates_train_only_once_rows_have_gathered(model):
    model.update(TABLE[:1500])
    ends = range(1524, 1740, 24)
    retrained = [model.update(TABLE[:end]).describe()["last_update"]["retrained"] for end in ends]
    assert retrained == [False, False, False, True] * 2 + [False]


@pytest.mark.parametrize("factor", [(1.8, 32), (1000, 0), (1, -273)])
@pytest.mark.parametrize(("start", "change"), [(0, 0), (1500, 0), (0, 1800), (0, 2095)])
def test_a_target_in_another_unit_is_refused(model, factor, start, change):
    table, before = TABLE[:2100].copy(), model.fitted
    table.iloc[change:, 0] = factor[0] * table["y"].iloc[change:] + factor[1]
    with pytest.raises(InputError, match=r"'y' reads about.*another unit"):
        model.update(table[start:])
    assert model.fitted is before


@pytest.mark.parametrize(("column", "step"), [("y", 40), ("y", -60), ("lead", 30)])
@pytest.mark.parametrize("start", [0, 1500])
def test_a_real_step_is_learnt_once_it_has_lasted(model, column, step, start):
    table = TABLE.assign(**{column: TABLE[column] + step * (np.arange(2600) >= 1600)})
    with pytest.raises(InputError, match="update again later"):
        model.update(table[start:1610])
    usual, before = rmse(later(model)), later(model, table)
    after = later(model.update(table[start:2100]).update(table[:2100]), table)
    assert (before["flags"] != "").all() and (after["flags"] == "").all()
    assert rmse(after) < 1.2 * usual


def sunshine(rows=4000):
    """Nothing at night, and a slow rise each morning."""
    steps = np.arange(rows)
    power = np.sin(2 * np.pi * steps / 96).clip(0) * (0.8 + 0.2 * np.sin(steps / 150))
    return pd.DataFrame({"y": power}, pd.date_range("2021-01-01", periods=rows, freq="15min"))


@pytest.mark.parametrize(("start", "end"), [(0, 3480), (0, 3530), (2900, 3530)])
def test_a_unit_that_changes_at_night_is_refused_by_day_and_by_night(start, end):
    table = sunshine()
    model = small(model="linear").fit(table[:3000], "y")
    table.iloc[3050:] *= 10
    with pytest.raises(InputError, match=r"'y' reads about.*since 2021-02-02.*another unit"):
        model.update(table[start:end])


def test_brief_faults_hold_no_later_update_up():
    table = sunshine()
    model = small(model="linear").fit(table[:3000], "y")
    table.iloc[3400:3405] = table.iloc[3470:3475] = 9.0
    assert model.update(table[:3480]).describe()["last_update"]["new_rows"] > 480


def test_kelvin_is_no_real_step_even_where_readings_vary_widely():
    wide, late = TABLE.assign(y=4 * TABLE["y"]), np.arange(2600) >= 1600
    model = small(model="linear").fit(wide[:1500], "y")
    with pytest.raises(InputError, match="another unit"):
        model.update(wide.assign(y=wide["y"] + 273.15 * late))
    assert model.update(wide.assign(y=wide["y"] + 180 * late)).describe()["last_update"][
        "retrained"
    ]


def test_a_nearby_unit_shows_in_the_rows_already_learnt(model):
    with pytest.raises(InputError, match=r"'y'.*another unit"):
        model.update(TABLE.assign(y=1.6 * TABLE["y"]))


def test_another_unit_is_refused_in_an_input_and_in_a_soft_sensor_s_target(model):
    with pytest.raises(InputError, match=r"'lead'.*since 2021-05-15 00:00"):
        model.update(TABLE.assign(lead=TABLE["lead"] + 273 * (np.arange(2600) >= 1800)))
    sensor = small(model="linear", horizon=0).fit(TABLE[:600], "y")
    with pytest.raises(InputError, match=r"'y'.*another unit"):
        sensor.update(TABLE.assign(y=1.8 * TABLE["y"] + 32))


@pytest.mark.slow
def test_a_past_stretch_in_another_unit_is_not_learnt(model):
    table, before = TABLE[:2100].copy(), rmse(later(model))
    table.iloc[1500:1900, 0] = 1.8 * table["y"].iloc[1500:1900] + 32
    assert rmse(later(model.update(table))) < 1.05 * before
    with pytest.raises(InputError, match="another unit"):
        model.update(table[:1900])


@pytest.mark.slow
@pytest.mark.parametrize("grows", [False, True])
def test_drift_and_growth_far_out_of_the_range_are_learnt(model, grows):
    age = (np.arange(2600) - 1500).clip(0)
    table = TABLE.assign(y=TABLE["y"] * np.exp(age / 400) if grows else TABLE["y"] + age / 10)
    before = rmse(later(model, table))
    assert model.update(table[:2100]).describe()["last_update"]["retrained"]
    assert rmse(later(model, table)) < before
    assert model.update(table[2050:2200]).describe()["last_update"]["new_rows"] == 100


@pytest.mark.parametrize("days", [[30], [3], [30, 60], [30] * 5])
def test_dates_mistyped_ahead_do_not_move_the_cutoff(model, days):
    table = TABLE[:1530].reset_index()
    table.loc[table.index[-10 : len(days) - 10], "time"] += pd.to_timedelta(days, "D")
    assert model.update(table).describe()["last_update"]["new_rows"] == 330
    assert model.backtest(TABLE)["time"].min() == TABLE.index[1530]


def test_rows_of_known_inputs_alone_do_not_move_the_cutoff(model):
    model.update(TABLE[1500:1600].assign(y=TABLE["y"][:1530], lead=TABLE["lead"][:1530]))
    assert model.backtest(TABLE)["time"].min() == TABLE.index[1530]


def test_rows_after_a_real_outage_move_the_cutoff(model):
    model.update(pd.concat([TABLE[1450:1500], TABLE[2000:2012]]))
    assert model.backtest(TABLE)["time"].min() == TABLE.index[2012]


def test_an_update_of_one_series_leaves_the_others_unseen(tmp_path):
    table = fleet()
    early = table[table["time"] < TABLE.index[300]]
    model = small(model="linear").fit(early, "y", series="site").update(early)
    model.update(table[table["site"] == "south"][:350]).save(tmp_path)
    model = Forecaster.load(tmp_path)
    first = model.backtest(table).groupby("series", observed=True)["time"].min()
    assert first.to_dict() == {"north": TABLE.index[300], "south": TABLE.index[350]}
    assert model.update(table).describe()["last_update"]["new_rows"] == 150


def test_the_intervals_take_in_larger_errors(model):
    noisy = TABLE.assign(y=TABLE["y"] + np.random.default_rng(1).normal(0, 0.3, len(TABLE)))

    def width():
        ahead = model.predict(noisy[2300:2312], noisy[2312:][["plan"]])
        return (ahead["upper_95"] - ahead["lower_95"]).mean()

    before = width()
    model.update(noisy[1500:2200])
    assert width() > 1.8 * before


def test_a_failed_update_changes_nothing(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = model.describe(), model.backtest(TABLE)
    with pytest.raises(InputError, match=r"'lead'.*another unit"):
        model.update(TABLE.assign(lead=TABLE["lead"] + 273))
    monkeypatch.setattr(type(model.fitted.model), "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.update(TABLE)
    assert model.describe() == before[0]
    pd.testing.assert_frame_equal(model.backtest(TABLE), before[1])


@pytest.mark.slow
@pytest.mark.parametrize("decimals", [4, 1, 0])
def test_trained_rows_are_known_when_rounded(decimals):
    table = plant(700, freq=None)
    model = small(model="linear").fit(table[:600], "y").update(table[:600])
    assert len(model.backtest(table.round(decimals))) == 100
    assert len(model.backtest(table[250:].round(decimals).reset_index(drop=True))) == 100
    assert len(model.backtest(plant(100, seed=9, freq=None).round(decimals))) == 100 - 12
    rounded = small(model="linear").fit(table[:600].round(decimals), "y")
    assert len(rounded.backtest(table)) == 220
