"""`score` on a growing table, and the commands of the daily routine."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from forecast_cases import fleet, plant, rmse, small

from cwt_ext.forecast import Forecaster, InputError, score
from cwt_ext.forecast.evaluation.drift import drift
from cwt_ext.forecast.report import write_report

GROWN = plant(1000)


def disturbed(rows, column="y"):
    """The last `rows` have noise that nothing can forecast."""
    noise = np.random.default_rng(1).normal(0, 8, 1000)
    return GROWN.assign(**{column: GROWN[column] + noise * (np.arange(1000) >= 1000 - rows)})


@pytest.fixture(scope="module")
def model():
    return small(model="linear").fit(GROWN[:700], "y").update(GROWN[:700])


def test_only_new_rows_are_scored(model):
    scores = model.score(GROWN)
    assert scores["points"] == 300
    assert scores["scored"] == {"start": str(GROWN.index[700]), "end": str(GROWN.index[-1])}
    assert scores["rmse"] == pytest.approx(rmse(model.backtest(GROWN)))
    assert scores["drift"]["drifted"] is False
    with pytest.raises(InputError, match="nothing to back-test"):
        model.score(GROWN[:700])


def test_drift_is_found(model):
    assert model.score(disturbed(300))["drift"]["drifted"]


@pytest.mark.parametrize(
    ("errors", "since"),
    [
        ([1.0] * 300 + [2.0] * 100, "300"),
        ([2.0] * 400, "0"),
        ([1.4] * 400, None),
        ([2.0] * 4, None),
    ],
)
def test_older_rows_dilute_no_drift_and_a_few_bad_ones_are_none(model, errors, since):
    rows = pd.DataFrame(
        {"origin": range(len(errors)), "target": "y", "actual": 0, "forecast": errors}
    )
    found = drift(rows, model.fitted.schema, {}, {"targets": {"y": {"rmse": 1}}})["targets"]["y"]
    assert (found["since"] if found["drifted"] else None) == since


def test_drift_is_measured_from_the_reference(model):
    noisy = disturbed(300)
    assert not model.score(noisy, reference=score(model.backtest(noisy)))["drift"]["drifted"]
    with pytest.raises(InputError, match="result of score"):
        model.score(noisy, reference={"rmse": 1})


def test_a_large_target_hides_no_drift_of_a_small_one():
    def with_large(table):
        return table.assign(large=1000 * GROWN["lead"])

    model = small(model="linear").fit(with_large(GROWN[:700]), ["large", "y"])
    found = model.score(with_large(disturbed(300)))["drift"]
    assert {name: t["drifted"] for name, t in found["targets"].items()} == {
        "large": False,
        "y": True,
    }
    assert "'y' has drifted" in found["verdict"]


@pytest.mark.parametrize("earlier", [None, "by series", "pooled"])
def test_each_series_drifts_from_its_own_error(earlier):
    table = fleet(700)
    late, is_small = table["time"] >= GROWN.index[400], table["site"] == "north"
    model = small(model="linear").fit(table[~late], "y", series="site")
    reference = earlier and score(model.backtest(table[~late]))
    if earlier == "pooled":  # as earlier releases wrote it
        del reference["targets"]["y"]["rmse_by_series"]
    for healthy in (table, table[is_small], table[~is_small]):
        assert model.score(healthy, reference=reference)["drift"]["drifted"] is False

    noise = np.random.default_rng(1).normal(0, 8, len(table)) * (late & is_small)
    found = model.score(table.assign(y=table["y"] + noise), reference=reference)["drift"]
    assert found["drifted"] and found["targets"]["y"]["series"] == ["north"]
    assert "drifted in 'north'" in found["verdict"]


@pytest.mark.parametrize(("growth", "named"), [(1, []), (8, ["s7"])])
def test_one_series_among_many_drifts_alone_but_not_by_a_spike(model, growth, named):
    names = [f"s{number}" for number in range(200)]
    errors = np.random.default_rng(0).normal(size=(40, 200))
    errors[-1, 3] = 30
    errors[:, 7] *= growth
    rows = pd.DataFrame(errors, columns=names).rename_axis("origin").reset_index()
    rows = rows.melt("origin", var_name="series", value_name="forecast")
    (y,) = model.fitted.schema.targets
    schema = replace(model.fitted.schema, series=names, targets=[replace(y, scale=[1.0] * 200)])
    found = drift(rows.assign(target="y", actual=0), schema, {}, {"targets": {"y": {"rmse": 1}}})
    pooled = found["targets"]["y"]
    assert pooled["ratio"] < 1.5 and pooled["series"] == named
    assert found["drifted"] == bool(named)


@pytest.mark.slow
def test_the_commands(cwt):
    GROWN[:700].to_csv("plant.csv")
    cwt("fit plant.csv --target y --model linear --window 12 --out run")
    saved = {path: path.read_bytes() for path in Path("run").iterdir()}
    fitted = json.loads(saved[Path("run/metrics.json")])

    GROWN.to_csv("plant.csv")
    scores = json.loads(cwt("score run plant.csv --json --strict").out)
    assert scores.keys() >= fitted.keys() and scores["points"] == 300
    assert scores["drift"]["targets"]["y"]["usual_rmse"] == fitted["rmse"]

    disturbed(300).to_csv("plant.csv")
    assert "has drifted" in cwt("score run plant.csv --strict --report pages/today.html", 3).out
    assert "has drifted" in Path("pages/today.html").read_text(encoding="utf-8")
    assert "--overwrite" in cwt("score run plant.csv --report pages/today.html", 1).err
    assert ".html" in cwt("score run plant.csv --report plant.csv --overwrite", 1).err

    assert "2 steps" in cwt("explain run plant.csv").out
    assert "lead" in json.loads(cwt("explain run plant.csv --json").out)["importance"]
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == saved


def test_with_lab_values_a_soft_sensor_must_beat_the_last_of_them(tmp_path):
    table = GROWN.assign(y=GROWN["plan"] + np.arange(1000).clip(700) / 20)
    model = small(horizon=0, model="linear").fit(table[:700], "y")
    lab = table[["y"]][710::10]
    result = model.backtest(table, lab=lab).set_index("time")
    held = lab["y"].reindex(result.index).shift().ffill().fillna(result["mean"])
    np.testing.assert_allclose(result["last_lab"], held)
    scores = model.score(table, lab=lab)
    assert scores["best_baseline"] == "last_lab" and "the last lab value" in scores["verdict"]

    write_report(tmp_path / "page.html", model, table, result.reset_index(), scores, lab)
    latest = model.predict(table, lab=lab)["forecast"].iloc[-1]
    said = re.search(r"latest estimate of y is (\S+)", (tmp_path / "page.html").read_text("utf-8"))
    assert float(said[1]) == pytest.approx(latest, abs=0.06)


@pytest.mark.parametrize("command", ["forecast", "score"])
def test_an_option_that_a_lab_file_asks_for_reaches_it(cwt, command):
    small(horizon=0, model="linear").fit(GROWN[:700], "y").save("run")
    GROWN.to_csv("plant.csv")
    GROWN[["y"]][750:760].to_csv("lab.csv", date_format="%d/%m/%Y %H:%M")  # of 1 April
    assert "--dayfirst" in cwt(f"{command} run plant.csv --lab lab.csv", 1).err
    cwt(f"{command} run plant.csv --lab lab.csv --dayfirst")


@pytest.mark.slow
def test_the_manual_s_script(model, tmp_path):
    page = (Path(__file__).parents[2] / "docs/daily.md").read_text("utf-8")
    (tmp_path / "daily.sh").write_text(re.search(r"#!/bin/sh.*?(?=```)", page, re.S)[0])
    for name, line in {"cwt": f'"{sys.executable}" -m cwt_ext.cli "$@"', "date": "echo 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")  # so it is Monday, and day 1
        (tmp_path / name).chmod(0o755)

    def day():
        environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(["sh", tmp_path / "daily.sh"], env=environment).returncode

    model.save(tmp_path / "run")
    GROWN[:724].to_csv(tmp_path / "plant.csv")
    assert day() == 0
    assert list(pd.read_csv(tmp_path / "out/1.csv")["time"]) == [str(GROWN.index[724])]
    assert "What is coming" in (tmp_path / "out/1.html").read_text("utf-8")
    assert Forecaster.load(tmp_path / "run").score(GROWN)["points"] == 1000 - 724
    assert day() == 1

    saved = (tmp_path / "run/model.json").read_bytes()
    GROWN[:800].assign(lead=GROWN["lead"][:760]).to_csv(tmp_path / "plant.csv")
    assert day() == 3
    assert (tmp_path / "run/model.json").read_bytes() == saved
