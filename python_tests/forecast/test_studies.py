"""Comparisons and sweeps, from Python and as commands."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
from forecast_cases import SMALL, plant, rmse, small

from cwt_ext.forecast import Forecaster, InputError, score
from cwt_ext.forecast.models import MODELS
from cwt_ext.forecast.studies import Comparison, Sweep

TINY = SMALL | {"window": 6, "epochs": 1}
TASK = "plant.csv --target y --out run --window 6 --hidden 6 --members 2 --epochs 1"


@pytest.fixture
def fits(monkeypatch):
    """The settings of every network fitted."""
    made, fit = [], Forecaster.fit

    def counted(self, *arguments, **options):
        if self.settings.model == "cwtlstm":
            made.append(self.settings)
        return fit(self, *arguments, **options)

    monkeypatch.setattr(Forecaster, "fit", counted)
    return made


@pytest.mark.slow
def test_a_comparison_scores_what_separate_fits_score():
    table = plant(300)
    table.iloc[250:260, 0] = np.nan
    study = Comparison(table, "y", models=["ridge", "lstm"], seeds=2, seed=5, known="plan", **TINY)
    runs = study.run().runs()
    planned = [("ridge", 5), ("lstm", 5), ("lstm", 6), ("persistence", 5), ("seasonal", 5)]
    assert list(zip(runs["model"], runs["seed"], strict=True)) == planned
    assert set(runs["points"]) == {50}
    for run in runs.to_dict("records"):
        alone = Forecaster(model=run["model"], seed=run["seed"], **TINY)
        expected = score(alone.fit(table, "y", known="plan").backtest(table))
        for name in ("rmse", "mae", "mape", "r2", "large_change_rmse"):
            assert run[name] == pytest.approx(expected[name])

    summary = study.summary().set_index("model")
    assert summary.loc["lstm", "rmse"] == pytest.approx(np.mean(runs["rmse"][1:3]))
    assert summary.loc["lstm", "rmse_sd"] == pytest.approx(np.std(runs["rmse"][1:3], ddof=1))
    assert summary.loc["persistence", "rmse_verdict"] == "worse"
    assert re.search("ridge beats .*persistence", study.findings()[1])


def test_a_comparison_says_when_the_first_model_loses_or_ties():
    table = plant(600)
    study = Comparison(table, "y", models=["persistence", "ridge"], window=6, season=1).run()
    assert "loses to ridge; persistence is within the noise of seasonal" in study.findings()[1]


def test_bare_networks_have_no_linear_path_calendar_or_ensemble(fits):
    Comparison(plant(300), "y", models="cwtlstm", seeds=1, bare=True, window=6, epochs=1).run()
    assert [(s.linear, s.calendar, s.members) for s in fits] == [(False, False, 1)]


def test_a_model_that_cannot_run_is_skipped_with_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    models = ["varmax", "xgboost", "ridge"]
    study = Comparison(plant(300), "y", models=models, window=3, horizon=0).run()
    assert list(study.summary()["model"]) == ["ridge", "persistence", "seasonal"]
    assert "horizon 0" in study.skipped["varmax"]
    assert ".[baselines]" in " ".join(study.findings())


def test_a_constant_test_stretch_has_no_large_changes_to_judge(tmp_path):
    table = plant(300)
    table.iloc[230:, 0] = 0.0
    study = Comparison(table, "y", models=["linear"], window=6).run()
    study.save(tmp_path)
    first, second, _ = json.loads((tmp_path / "compare.json").read_text())["summary"]
    assert first["r2"] is first["mape"] is first["large_change_rmse"] is None
    assert second["large_change_rmse_verdict"] == "cannot tell"


def test_the_default_sweep_covers_what_the_model_has():
    def tried(**options):
        return [entry.name for entry in Sweep(plant(300), "y", window=8, **options).entries]

    windows = ["window 2", "window 4", "window 8", "window 16"]
    assert tried(model="ridge") == windows
    assert tried(model="lstm") == windows + [f"batch_size {2**n}" for n in range(4, 9)]
    assert tried()[9:12] == ["periods 1", "periods 1,2,1 reset", "periods 1,2,1 hold"]


def test_a_sweep_chooses_on_validation_rows():
    """A long window finds the cycle in the validation rows; the test rows no longer have it."""
    random = np.random.default_rng(0)
    y = np.tile(random.normal(size=7), 100) + 0.05 * random.normal(size=700)
    y[560:] = y[:560].mean() + random.normal(size=140)
    table = pd.DataFrame({"y": y})
    study = Sweep(table, "y", model="ridge", vary={"window": [1, 8]}).run()
    summary = study.summary().set_index("value")
    assert summary["rmse"].idxmin() == "1"
    assert study.best.settings.window == 8
    assert list(summary["verdict"]) == ["worse", "best"]
    assert summary.loc["8", "rmse"] == pytest.approx(
        rmse(small(8, model="ridge").fit(table, "y").backtest(table))
    )


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_makes_no_run_twice(tmp_path, fits):
    def sweep(table):
        return Sweep(table, "y", vary={"window": [3, 6], "batch_size": [32, 8]}, seeds=2, **TINY)

    def interrupt(title, run):
        if len(fits) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(plant(300)).run(tmp_path, interrupt)
    resumed = sweep(plant(300)).run(tmp_path).runs()
    assert len(fits) == len(set(fits)) == 6
    scores = resumed.columns.drop(["seconds", "cpu_seconds"])
    pd.testing.assert_frame_equal(resumed[scores], sweep(plant(300)).run().runs()[scores])

    fits.clear()
    next((tmp_path / "runs").iterdir()).write_text('{"scores": ')
    sweep(plant(300)).run(tmp_path)
    assert len(fits) == 1
    edited = plant(300)
    edited.iloc[7, 1] += 1
    sweep(edited).run(tmp_path)
    assert len(fits) == 7


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vary": {"horizon": [1, 2]}}, "not horizon"),
        ({"vary": {"periods": [(1, 2)]}, "model": "lstm"}, "not periods"),
        ({"vary": {"window": []}}, "list of values"),
        ({"vary": {"window": [4, -1]}}, "window must be"),
        ({"vary": {"window": [5000]}}, "too few rows"),
        ({"seeds": 0}, "seeds must be"),
        ({"drop": "nothing"}, "no column"),
    ],
)
def test_a_sweep_refuses_what_it_cannot_do(options, cause):
    with pytest.raises(InputError, match=cause):
        Sweep(plant(300), "y", **TINY | options).run()


@pytest.mark.slow
def test_compare_command(cwt, tmp_path):
    plant(300).to_csv("plant.csv")
    output = "".join(cwt(f"compare {TASK} --seeds 2"))
    runs = pd.read_csv("run/compare.csv")
    assert list(runs.columns[:7]) == ["model", "seed", "rmse", "mae", "mape", "r2", "seconds"]
    assert set(runs["model"]) == set(MODELS)
    assert runs["points"].nunique() == 1
    assert (runs["seconds"] > 0).all()
    assert "largest tenth of changes" in output
    page = (tmp_path / "run/compare.html").read_text(encoding="utf-8")
    assert all(name in page for name in MODELS)
    assert "<svg" in page

    written = (tmp_path / "run/compare.csv").read_bytes()
    assert "done earlier" in cwt(f"compare {TASK} --seeds 2").err
    assert "--overwrite" in cwt(f"compare {TASK} --models ridge", status=1).err
    assert (tmp_path / "run/compare.csv").read_bytes() == written
    cwt(f"compare {TASK} --models ridge,svr --model linear --overwrite")
    assert list(pd.read_csv("run/compare.csv")["model"][:3]) == ["ridge", "svr", "linear"]
    assert "no model 'gru'" in cwt(f"compare {TASK} --model gru", status=1).err


@pytest.mark.slow
def test_sweep_command(cwt, tmp_path):
    tried = "--windows 3,5000 --period-set 1 --period-set 1,3 --dormancies reset,hold"
    plant(300).to_csv("plant.csv")
    output = "".join(cwt(f"sweep {TASK} {tried} --seeds 2"))
    runs = pd.read_csv("run/sweep.csv", dtype={"value": str})
    assert list(runs["value"][::2]) == ["3", "1", "1,3 reset", "1,3 hold"]
    assert list(runs["window"][::2]) == [3, 6, 6, 6]
    assert list(runs["seed"]) == [0, 1] * 4
    assert "Best on validation rows" in output
    assert "Skipped window 5000: too few rows" in output
    assert "<svg" in (tmp_path / "run/sweep.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_attention_command(cwt, tmp_path):
    small(model="tpa-cwtlstm").fit(plant(300), "y").save("model")
    cwt("attention model plant.csv --out seen --last 40")
    weights = pd.read_csv("seen/attention.csv", index_col="origin")
    assert weights.shape == (40, 6)
    assert ((weights > 0) & (weights < 1)).all(axis=None)
    assert (tmp_path / "seen/attention.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in cwt("attention model plant.csv --out seen", status=1).err


@pytest.mark.slow
def test_names_stay_text_in_the_report_and_other_results_stay_put(tmp_path):
    name = "<script>alert(1)</script> $x^$"
    table = plant(300).rename(columns={"y": name})
    Comparison(table, [name, "plan"], models=["linear"]).run().save(tmp_path, name)
    page = (tmp_path / "compare.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    with pytest.raises(InputError, match="another study"):
        Comparison(table, name, models=["linear"]).run().save(tmp_path)
