"""A soft sensor that is told of laboratory values."""

import json

import numpy as np
import pandas as pd
import pytest
from forecast_cases import plant, rmse, small

from cwt_ext.cli import main
from cwt_ext.forecast import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def model():
    return small(horizon=0, model="linear").fit(plant(), "y")


def drifting():
    """From the test rows on, the target creeps away from what the inputs say."""
    table = plant(2000)
    return table.assign(y=table["y"] + (np.arange(2000) - 480).clip(0) / 500)


def daily(table):
    return table[["y"]].where(pd.Series(table.index.hour == 8, table.index), axis=0)


def test_a_sample_a_day_takes_out_the_drift(model):
    table = drifting()
    result = model.backtest(table, lab=daily(table))
    assert rmse(model.backtest(table)) > 1.5
    assert rmse(result) < 0.2
    assert result["actual"].between(result["lower_95"], result["upper_95"]).mean() > 0.9
    estimates = model.predict(table.drop(columns="y"), lab=daily(table))
    np.testing.assert_allclose(estimates["forecast"][-100:], result["forecast"][-100:], rtol=1e-6)


def test_without_drift_the_samples_do_no_harm(model):
    table = plant(600)
    assert rmse(model.backtest(table, lab=daily(table))) < 1.1 * rmse(model.backtest(table))


def test_a_sample_corrects_only_later_rows(model):
    table, lab = drifting(), daily(drifting())
    before = model.backtest(table, lab=lab)
    lab.loc["2021-05-01 08:00"] += 0.3
    changed = before["time"][before["forecast"] != model.backtest(table, lab=lab)["forecast"]]
    assert changed.min() == pd.Timestamp("2021-05-01 09:00")


def test_a_mistyped_sample_does_little(model):
    table, lab = drifting(), daily(drifting())
    lab.loc["2021-05-01 08:00"] *= 100
    assert rmse(model.backtest(table, lab=lab)) < 0.25


def test_the_interval_widens_when_the_samples_stop(model):
    table = drifting()
    result = model.backtest(table, lab=daily(table)[:1500])[-400:]
    assert result["actual"].between(result["lower_95"], result["upper_95"]).mean() > 0.9


def test_samples_may_be_taken_at_any_time(model):
    table = drifting()
    lab = daily(table).dropna()
    odd = lab.set_axis(lab.index + pd.to_timedelta(np.arange(len(lab)) % 7 * 4, "min"))
    pd.testing.assert_frame_equal(
        model.backtest(table, lab=odd), model.backtest(table, lab=daily(table))
    )


@pytest.mark.parametrize("is_absent", [False, True])
def test_a_target_in_the_lab_values_alone_is_scored_before_it_corrects(model, is_absent):
    table, lab = drifting(), daily(drifting())
    bare = table.drop(columns="y") if is_absent else table.assign(y=np.nan)
    result, whole = (model.backtest(each, lab=lab).set_index("time") for each in (bare, table))
    assert list(result.index) == list(lab[480:].dropna().index)
    columns = ["actual", "forecast", "lower_95", "last_lab"]
    pd.testing.assert_frame_equal(result[columns], whole.loc[result.index, columns])


@pytest.mark.slow
def test_the_command_scores_and_reports_from_the_lab_file(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("run")
    plant(960).drop(columns="y").to_csv("plant.csv")
    daily(plant(960)).dropna().to_csv("lab.csv")
    with pytest.raises(SystemExit, match="0"):
        main(["score", "run", "plant.csv", "--lab", "lab.csv", "--json", "--report", "page.html"])
    assert json.loads(capsys.readouterr().out)["points"] == 20
    assert "latest estimate of y" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("since", ["2021-03-01", "2021-05-01"])
def test_lab_values_in_another_unit_are_refused(model, since):
    lab = daily(drifting())
    lab.loc[since:] *= 1000
    for use in (model.predict, model.score):
        with pytest.raises(InputError, match=rf"'y' reads about .* since {since}.*another unit"):
            use(drifting(), lab=lab)


def test_a_past_stretch_in_another_unit_corrects_nothing(model):
    lab = daily(drifting())
    lab.loc["2021-05-01":"2021-05-08"] *= 1000
    assert rmse(model.backtest(drifting(), lab=lab)) < 0.3


def test_lab_values_that_are_of_no_use_are_refused(model):
    with pytest.raises(InputError, match="no column 'y'"):
        model.predict(plant(), lab=plant()[["lead"]])
    with pytest.raises(InputError, match="no lab value falls"):
        model.predict(plant(), lab=plant(start="2020-01-01"))
    with pytest.raises(InputError, match="soft sensor"):
        small(model="persistence").fit(plant(), "y").predict(plant(), lab=plant())
