"""Explanations of simulated processes whose gains and lags are known."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from forecast_cases import fleet, plant, small

from cwt_ext.forecast import InputError
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.tables import as_table


def process(rows=900):
    random = np.random.default_rng(0)
    feed, air, junk, noise = random.normal(size=(4, rows))
    mode = random.choice(["day", "night", "wash"], rows)
    y = 3 * np.roll(feed, 2) - 1.5 * np.roll(air, 5) + 2 * np.roll(mode == "wash", 3) + 0.1 * noise
    return pd.DataFrame({"y": y, "feed": 10 * feed, "air": air, "junk": junk, "mode": mode})


def drivers(explanation, target="y"):
    return {driver["input"]: driver for driver in explanation["targets"][target]}


@pytest.mark.parametrize(
    ("model", "horizon"),
    [("ridge", 2), ("ridge", 0), ("linear", 1), pytest.param("cwtlstm", 2, marks=pytest.mark.slow)],
)
def test_gains_and_lags_are_recovered(model, horizon):
    table = process()
    explanation = small(horizon=horizon, model=model).fit(table, "y").explain(table)
    json.dumps(explanation, allow_nan=False)
    shares, found = explanation["importance"], drivers(explanation)
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["feed"] / shares["air"] == pytest.approx(2, rel=0.3)
    assert shares["junk"] < 0.03
    assert [found[name]["lag"] for name in ("feed", "air", "mode")] == [2, 5, 3]
    assert [found[name]["direction"] for name in ("feed", "air")] == ["up", "down"]
    assert [found[name]["slope"] for name in ("feed", "air")] == pytest.approx([0.3, -1.5], rel=0.2)
    labels = found["mode"]["labels"]
    assert labels["wash"] - labels["day"] == pytest.approx(2, rel=0.2)


def test_a_known_input_acts_at_once_and_each_target_has_its_own_drivers():
    table = plant().assign(z=lambda table: -4 * table["lead"].shift(1, fill_value=0))
    explanation = small(model="ridge").fit(table, ["y", "z"], known="plan").explain(table)
    plan, lead = drivers(explanation)["plan"], drivers(explanation, "z")["lead"]
    assert (plan["lag"], plan["slope"]) == (0, pytest.approx(1, rel=0.1))
    assert (lead["lag"], lead["direction"]) == (1, "down") and lead["share"] > 0.8


@pytest.mark.slow
def test_a_u_shaped_effect_has_no_one_direction():
    table = process().assign(y=lambda table: table["air"] ** 2)[["y", "air"]]
    model = small(window=2, horizon=0, model="xgboost").fit(table, "y")
    assert drivers(model.explain(table.drop(columns="y")))["air"]["direction"] == "mixed"


def test_a_naive_model_is_driven_by_its_target_alone():
    explanation = small(model="seasonal", season=24, window=30).fit(plant(), "y").explain(plant())
    assert explanation["importance"] == {"y": 1, "lead": 0, "plan": 0, "(calendar)": 0}
    assert (drivers(explanation)["y"]["lag"], drivers(explanation)["y"]["slope"]) == (
        24,
        pytest.approx(1),
    )


def test_lags_tried_in_batches_give_the_same(monkeypatch):
    model = small(model="ridge").fit(process(), "y")
    expected = [driver["lag"] for driver in model.explain(process())["targets"]["y"]]
    monkeypatch.setattr("cwt_ext.forecast.evaluation.drivers._MOST_VALUES_COPIED", 8_000)
    assert [driver["lag"] for driver in model.explain(process())["targets"]["y"]] == expected


def test_too_few_rows_are_refused():
    with pytest.raises(InputError, match="needs 14 rows"):
        small(model="persistence").fit(plant(), "y").explain(plant(13))


@pytest.mark.parametrize(
    "model", ["seasonal", "linear", pytest.param("cwtlstm", marks=pytest.mark.slow)]
)
def test_excerpts_hold_all_that_a_model_reads(model):
    table = fleet()
    table.loc[200:215, "y"] = np.nan
    fitted = small(horizon=3, model=model).fit(table, "y", series="site", known="plan").fitted
    data = Dataset(as_table(table, like=fitted.schema.reading), fitted.schema, torch.device("cpu"))
    origins = torch.tensor([11, 20, 218, 396, 411, 790])
    expected = fitted.model.predict(data.windows, origins)
    torch.testing.assert_close(fitted.model.predict(*data.windows.excerpts(origins)), expected)
