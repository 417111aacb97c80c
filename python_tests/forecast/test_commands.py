"""The `cwt` command, as a user runs it."""

import io
import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
from forecast_cases import plant, rmse

from cwt_ext.cli import options
from cwt_ext.forecast import Forecaster, InputError, Settings
from cwt_ext.forecast.pipeline import run_into

QUICK = "--window 12 --hidden 6 --members 2 --epochs 2"
FIT = f"fit plant.csv --target y --out run {QUICK}"


def test_fit_then_forecast(cwt, tmp_path):
    output = cwt(f"{FIT} --horizon 3")
    assert all(word in output.out for word in ("RMSE", "MAE", "MAPE", "R²", "persistence"))
    assert "training loss" in output.err
    assert "validation loss" in output.err

    backtest = pd.read_csv("run/backtest.csv")
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["points"] == len(backtest) == 118 * 3
    assert metrics["rmse"] == pytest.approx(rmse(backtest))
    assert "<html" in (tmp_path / "run/report.html").read_text(encoding="utf-8")

    ahead = pd.read_csv(io.StringIO(cwt("forecast run plant.csv").out), parse_dates=["time"])
    assert list(ahead["time"]) == list(plant(603).index[600:])
    assert (ahead["lower_80"] < ahead["forecast"]).all()
    with pytest.raises(InputError, match="has trained on"):
        Forecaster.load("run").backtest(plant())


@pytest.mark.slow
def test_without_the_update_the_saved_model_is_the_one_scored(cwt):
    cwt(f"{FIT} --no-update")
    again = Forecaster.load("run").backtest(plant())
    assert list(again["forecast"]) == pytest.approx(
        list(pd.read_csv("run/backtest.csv")["forecast"])
    )


@pytest.mark.slow
def test_known_inputs_from_a_second_file(cwt):
    cwt(f"{FIT} --known plan --horizon 2")
    assert "2021-03-26 00:00:00" in cwt("forecast run plant.csv", status=1).err
    plant(602)[["plan"]].iloc[600:].to_csv("plan.csv")
    cwt("forecast run plant.csv --future plan.csv --out next.csv")
    assert len(pd.read_csv("next.csv")) == 2


@pytest.mark.slow
def test_a_forecast_from_an_old_reading_comes_with_a_warning(cwt):
    cwt(f"{FIT} --model linear")
    assert not cwt("forecast run plant.csv").err
    plant().assign(y=plant()["y"][:-10]).to_csv("stale.csv")
    assert "'y': no recent reading" in cwt("forecast run stale.csv").err
    assert "no inputs known ahead" in cwt("forecast run plant.csv --future plant.csv", status=1).err


@pytest.mark.slow
def test_strict_writes_the_forecast_and_fails_on_a_flag(cwt):
    cwt(f"{FIT} --model linear")
    cwt("forecast run plant.csv --strict")
    plant().assign(lead=plant()["lead"][:-10]).to_csv("dead.csv")
    assert cwt("forecast run dead.csv --strict", status=3).out.endswith(",missing:lead\n")


@pytest.mark.slow
def test_update_replaces_the_model_and_leaves_the_scores(cwt, tmp_path):
    cwt(f"{FIT} --model linear")
    metrics = (tmp_path / "run/metrics.json").read_bytes()
    longer = pd.concat([plant(), plant(900, seed=1)[600:]])
    longer[600:624].to_csv("day.csv")
    assert "24 new rows. The weights stay" in cwt("update run day.csv").out
    longer[:800].to_csv("all.csv")
    assert "176 new rows. The weights were trained again" in cwt("update run all.csv").out
    assert len(Forecaster.load("run").backtest(longer)) == 100
    assert (tmp_path / "run/metrics.json").read_bytes() == metrics
    assert "not a saved model" in cwt("update nowhere all.csv", status=1).err


@pytest.mark.slow
def test_a_folder_that_a_fit_is_writing_to_is_refused(cwt):
    cwt(f"{FIT} --model linear")
    with run_into(Path("run"), "cpu", overwrite=True):
        for line in (f"{FIT} --overwrite", "update run plant.csv"):
            assert "another fit or update" in cwt(line, status=1).err


def test_lab_values_from_a_file(cwt):
    cwt(f"{FIT} --model linear --horizon 0")
    (plant()[["y"]] + 0.3).to_csv("lab.csv")
    plain, corrected = (
        pd.read_csv(io.StringIO(cwt(f"forecast run plant.csv {more}").out))["forecast"][-100:]
        for more in ("", "--lab lab.csv")
    )
    assert (corrected - plain).mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.slow
def test_the_encoding_of_the_fit_is_remembered(cwt):
    plant().rename(columns={"y": "расход"}).to_csv("ru.csv", encoding="cp1251")
    cwt("fit ru.csv --target расход --encoding cp1251 --model linear --out run")
    assert "расход" in cwt("forecast run ru.csv").out


@pytest.mark.slow
def test_columns_that_are_not_used_raise_no_question(cwt):
    table = plant().assign(net=lambda t: (300 * t["lead"]).round(), logged=lambda t: t.index)
    table.loc[table.index[::9], "net"] = -200
    table.to_csv("net.csv")
    fit = "fit net.csv --target y --model linear --out run"
    assert "--na -200" in cwt(fit, status=1).err
    cwt(f"{fit} --drop net --drop logged")
    assert cwt("forecast run net.csv").out == cwt("forecast run plant.csv").out
    assert "holds times" in cwt("fit plant.csv --target time --out other", status=1).err


def test_a_loss_to_a_naive_forecast_is_said_plainly(cwt):
    assert "loses to persistence" in cwt(f"{FIT} --model seasonal --season 12").out


@pytest.mark.slow
def test_nothing_is_replaced_unasked(cwt, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/backtest.csv").write_text("mine")
    assert "--overwrite" in cwt(FIT, status=1).err
    assert "--overwrite" in cwt("demo --out run", status=1).err
    assert (tmp_path / "run/backtest.csv").read_text() == "mine"
    cwt(f"{FIT} --overwrite")
    assert "--overwrite" in cwt("demo --out run", status=1).err
    assert "--overwrite" in cwt("forecast run plant.csv --out run/backtest.csv", status=1).err
    for out, cause in {"./plant.csv": "holds the readings", "run": "is a folder"}.items():
        assert cause in cwt(f"forecast run plant.csv --out {out} --overwrite", status=1).err


@pytest.mark.slow
def test_an_interrupted_update_leaves_the_scored_model(cwt, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Forecaster, "update", interrupt)
    cwt(FIT, status=130)
    assert len(Forecaster.load("run").backtest(plant())) == len(pd.read_csv("run/backtest.csv"))


@pytest.mark.slow
def test_the_demo_says_it_is_simulated_and_runs_twice(cwt, tmp_path):
    for _ in range(2):
        assert "Simulated" in cwt(f"demo {QUICK}").out
    metrics = json.loads((tmp_path / "cwt-demo/metrics.json").read_text())
    assert metrics["rmse"] < 0.5 * metrics["baselines"]["persistence"]["rmse"]


@pytest.mark.slow
def test_column_names_stay_text(cwt):
    name = "=[/b]温度"
    plant().rename(columns={"y": name}).to_csv("named.csv")
    assert name in cwt(f"fit named.csv --target {name} --out run --model linear").out
    assert set(pd.read_csv("run/backtest.csv")["target"]) == {f"'{name}"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit absent.csv --target y --out run", "absent.csv"),
        ("fit plant.csv --target z --out run", "no column 'z'"),
        ("fit plant.csv --target y --out plant.csv/run", "not a writable folder"),
        (f"{FIT} --periods 1,two", "periods"),
        (f"{FIT} --horizon 500", "too few rows"),
        (f"{FIT} --split 590,8 --horizon 4", "test rows"),
        ("forecast . plant.csv", "not a saved model"),
    ],
)
def test_a_mistake_gets_one_line(cwt, tmp_path, line, cause):
    (message,) = cwt(line, status=1).err.splitlines()
    assert cause in message
    assert not (tmp_path / "run").exists()


def test_info(cwt):
    facts = json.loads(cwt("info --json").out)
    assert isinstance(facts["cuda_architectures"], list)
    assert facts["backend"] in ("native", "stock")
    assert facts["reason"] in cwt("info").out


def test_every_setting_has_an_option():
    assert set(options.SETTINGS) == {field.name for field in fields(Settings)}


@pytest.mark.parametrize("arguments", [["--help"], ["fit", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cwt_ext.cli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy", "matplotlib"}
