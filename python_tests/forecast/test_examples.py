"""Each study in examples/, on a small simulated file laid out like the published one."""

import importlib
import json
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import plant

pytestmark = pytest.mark.slow
QUICK = {"hidden": 4, "members": 1, "epochs": 1, "batch_size": 16}


@pytest.fixture(autouse=True)
def among_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)


def study(name, file, only="", **settings):
    """The last run of each model, for each comparison that the script made."""
    arguments = [file, "--out", "out", "--seeds", "1", "--only", only]
    importlib.import_module(name).main([*arguments, "--set", json.dumps(QUICK | settings)])
    found = Path("out").glob("*/compare.csv")
    return {path.parent.name: pd.read_csv(path, index_col="model") for path in found}


def walks(rows, columns):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns)).cumsum(axis=0))


def test_air_quality(capsys):
    table = plant(300).set_axis(["CO(GT)", "NMHC(GT)", "T"], axis=1).round(1)
    table.iloc[280:285, 0] = -200
    table.insert(0, "Time", table.index.strftime("%H.%M.%S"))
    table.insert(0, "Date", table.index.strftime("%d/%m/%Y"))
    table.to_csv("air.csv", sep=";", decimal=",", index=False)
    parts = study("air_quality", "air.csv")
    assert set(parts) == {"bare-10", "bare-48", "default-10", "default-48"}
    assert all(list(runs["points"]) == [55] * 8 for runs in parts.values())
    assert set(pd.read_csv("out/sweep/sweep.csv")["setting"]) == {"window", "batch_size", "periods"}
    assert "0.425" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["kiln.xlsx", "debutanizer.txt"])
def test_secondary_air(file):
    table = walks(300, 2 if file == "kiln.xlsx" else 8)
    if file == "kiln.xlsx":
        table.add_prefix("air ").to_excel(file, sheet_name="Sheet2", index=False)
    else:
        np.savetxt(file, table)
    runs = study("secondary_air", file, only="bare-20")["bare-20"]
    changes = table.iloc[:, -1].diff()[240:]
    assert runs.loc["persistence", "rmse"] == pytest.approx(np.sqrt(np.mean(changes**2)))


def test_wind_farms():
    table = walks(400, 7).add_prefix("wp")
    table.index = pd.date_range("2009-07-01", periods=400, freq="h").strftime("%Y%m%d%H")
    table.drop(table.index[300:348]).to_csv("wind.csv", index_label="date")
    for runs in study("wind_farms", "wind.csv").values():
        assert runs.loc["tpa-bilstm", "points"] == (60 - 3) * 4 * 7


def test_demand():
    times = pd.date_range("2012-01-20", periods=1000, freq="30min", tz="UTC", name="Time")
    temperature = np.random.default_rng(0).normal(20, 5, 1000)
    weekend = times.tz_convert("Australia/Melbourne").day_of_week >= 5
    demand = 4000 + 50 * temperature - 900 * weekend
    pd.DataFrame({"Demand": demand, "Temperature": temperature}, times).to_csv("demand.csv")
    assert study("demand", "demand.csv")["bare"].loc["ridge", "rmse"] < 1
    columns = json.loads(Path("out/bare/compare.json").read_text())["columns"]
    assert columns["past"] == ["Temperature", "month", "weekend"]


def test_exchange_rates():
    table = walks(400, 8)
    table.to_csv("rates.txt.gz", header=False, index=False)
    runs = study("exchange_rates", "rates.txt.gz")["default"]
    last, later = table.to_numpy()[319:376], table.to_numpy()[325:382]
    expected = np.sqrt(np.mean((later - last) ** 2)) / later.std()
    assert runs.loc["persistence", "RSE 6"] == pytest.approx(expected)


def test_day_ahead_temperature():
    """Five-minute readings that climb one degree an hour and start afresh at midnight."""
    times = pd.date_range("2020-01-01", periods=40 * 288, freq="5min", name="datetime")
    pd.DataFrame({"T": times.hour}, times).to_csv("air.csv")
    for runs in study("day_ahead_temperature", "air.csv", split=[25 * 24, 5 * 24]).values():
        extremes = runs.loc["persistence", ["points", "MAE of highest", "MAE of lowest"]]
        assert list(extremes) == pytest.approx([10 * 12, 17 - 5, 6 - 5])


def test_etth1():
    table = walks(500, 7).add_prefix("load ")
    table.set_index(pd.date_range("2016-07-01", periods=500, freq="h", name="date")).to_csv("e.csv")
    runs = study("etth1", "e.csv", split=[240, 80, 80], window=24, horizon=8)["default"]
    scaled = (table / table[:240].std(ddof=0)).to_numpy()
    errors = [scaled[origin + 1 : origin + 9] - scaled[origin] for origin in range(319, 392)]
    assert runs.loc["persistence", "MSE"] == pytest.approx(np.mean(np.square(errors)))


@pytest.mark.parametrize("clip", [[], ["clip.wav"]])
def test_waveform(clip):
    with wave.open("clip.wav", "wb") as sound:
        sound.setparams((2, 2, 44_100, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(2000) / 60)).astype("<i2").tobytes())
    importlib.import_module("waveform").main([*clip, "--seeds", "1", "--epochs", "40"])
    runs = pd.read_csv("waveform/waveform.csv", index_col="model")
    assert runs["parameters"].between(950, 1050).all()
    assert runs.loc["rnn", "parameters"] == 31 * 31 + 31 + 32
    assert runs.loc["cwrnn", "nmse"] < 0.5 < runs.loc["rnn", "nmse"]


def test_skipping(monkeypatch):
    skipping = importlib.import_module("skipping")
    monkeypatch.setattr(skipping, "WINDOWS", (16,))
    monkeypatch.setattr(skipping, "SCORED", 64)
    plant(400).to_csv("plant.csv")
    arguments = ["--series", "plant.csv", "y", "4", "--seeds", "2", "--updates", "3"]
    skipping.main(arguments)
    runs = pd.read_csv("skipping/skipping.csv")
    assert runs.groupby("task").size().to_dict() == {
        "adding": 12,
        "characters": 10,
        "plant y +4 from 16": 12,
    }
    tried = Path("skipping/trials").glob("plant*, dense, *seed 0.json")
    chosen = runs.query("task.str.startswith('plant') and layer == 'dense' and seed == 0")
    least = min(json.loads(path.read_text())["validation"] for path in tried)
    assert chosen["validation"].item() == pytest.approx(least)

    monkeypatch.setattr(skipping, "train", None)  # so a second call must resume
    skipping.main(arguments)
    wanted = skipping.stretches(torch.arange(100), "validation", 20, 4, 500, None)[:, 20:]
    assert (wanted.min(), wanted.max()) == (70, 79)
