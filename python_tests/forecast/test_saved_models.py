"""Saving, loading, and what a loaded model does with the wrong table."""

import json
import os
import random
import shutil

import numpy as np
import pandas as pd
import pytest
import saved_models
from forecast_cases import fleet, plant, small

from cwt_ext.forecast import Forecaster, InputError, storage
from cwt_ext.tables import Spec

FIRST = saved_models.SAVED / "format_1" / "first"
EARLIER = sorted(set(saved_models.SAVED.glob("format_*/*")) - {FIRST})


@pytest.fixture(scope="module")
def model():
    return small(horizon=2).fit(plant(), "y")


@pytest.fixture
def folder(model, tmp_path):
    model.save(tmp_path / "run")
    return tmp_path / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"horizon": 0},
        {"linear": False, "calendar": False},
        {"model": "linear"},
        {"model": "seasonal"},
    ],
)
def test_a_loaded_model_is_the_saved_one(settings, tmp_path):
    table = fleet().assign(mode=lambda t: np.where(t["lead"] > 0, "开", "关"))
    saved = small(**settings).fit(table, "y", series="site", known="plan")
    saved.save(tmp_path)
    loaded = Forecaster.load(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
    pd.testing.assert_frame_equal(loaded.backtest(table), saved.backtest(table), check_exact=True)
    assert loaded.describe() == saved.describe()

    early = table[table["time"] < "2021-03-16"]
    pd.testing.assert_frame_equal(*(m.update(early).backtest(table) for m in (loaded, saved)))


def test_a_model_of_format_1_still_forecasts_the_same():
    table = pd.read_csv(saved_models.SAVED / "first.csv", parse_dates=["time"])
    expected = pd.read_csv(FIRST / "forecast.csv", parse_dates=["origin", "time"])
    result = Forecaster.load(FIRST).predict(table)
    assert list(result["time"]) == list(expected["time"])
    np.testing.assert_allclose(result["forecast"], expected["forecast"], rtol=1e-5)


@pytest.mark.parametrize("folder", EARLIER, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_every_kind_of_saved_model_still_gives_the_same_numbers(folder):
    table = saved_models.read(saved_models.CASES[folder.name][0])
    expected = pd.read_csv(folder / "forecast.csv")
    result = saved_models.forecasts(Forecaster.load(folder), table)
    assert list(result["time"].astype(str)) == list(expected["time"].astype(str))
    numbers = expected.filter(regex="forecast|lower|upper").columns
    np.testing.assert_allclose(result[numbers], expected[numbers], rtol=1e-4)


def test_column_order_and_extra_columns_do_not_matter(model):
    shuffled = plant().assign(extra=1.5)[["extra", "plan", "lead", "y"]]
    pd.testing.assert_frame_equal(model.predict(shuffled), model.predict(plant()))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (plant().drop(columns="lead"), "no column 'lead'"),
        (plant(freq="D"), "step"),
        (plant(freq="30min"), "step"),
        (plant(freq=None), "time"),
        (plant(5), "last 12 rows, but the table has 5"),
        (plant().assign(y=np.nan), "no reading of the target 'y'"),
        (plant().assign(lead=np.nan), "no reading of the input 'lead'"),
        (plant().assign(lead="broken"), "'lead'"),
    ],
)
def test_the_wrong_table_is_refused(model, table, message):
    with pytest.raises(InputError, match=message):
        model.predict(table)


def test_a_model_is_replaced_only_on_request(folder):
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    other = small(model="linear").fit(plant(), "y")
    with pytest.raises(InputError, match="overwrite"):
        other.save(folder)
    assert contents(folder) == before

    other.save(folder, overwrite=True)
    assert Forecaster.load(folder).settings.model == "linear"
    assert len(contents(folder)) == 3
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("writes", [0, 1])
def test_an_interrupted_save_leaves_the_old_model(model, folder, monkeypatch, writes):
    allowed = iter(range(writes))

    def fsync(_):
        if next(allowed, None) is None:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(KeyboardInterrupt):
        small(model="linear").fit(plant(), "y").save(folder, overwrite=True)
    pd.testing.assert_frame_equal(Forecaster.load(folder).predict(plant()), model.predict(plant()))
    assert not [name for name in contents(folder) if name.startswith(".")]


def test_a_newer_format_asks_for_an_upgrade(folder):
    (folder / "model.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        Forecaster.load(folder)


def test_missing_parts_are_named(folder):
    next(folder.glob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="safetensors is missing"):
        Forecaster.load(folder)
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="not a saved model"):
        Forecaster.load(folder)


def test_other_line_endings_are_not_damage(model, folder):
    path = folder / "model.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Forecaster.load(folder).describe() == model.describe()


def test_damaged_bytes_are_refused_or_harmless(model, folder):
    chance, refused, expected = random.Random(0), 0, model.predict(plant())
    for name, whole in list(contents(folder).items()) * 100:
        at = chance.randrange(len(whole))
        flipped = bytes([whole[at] ^ 1 << chance.randrange(8)])
        ending = chance.choice([b"", whole[at + 9 :], flipped + whole[at + 1 :]])
        (folder / name).write_bytes(whole[:at] + ending)
        try:
            pd.testing.assert_frame_equal(Forecaster.load(folder).predict(plant()), expected)
        except InputError as error:
            refused += 1
            assert "damaged" in str(error) or "newer" in str(error)
        (folder / name).write_bytes(whole)
    assert refused > 180


def test_parts_that_do_not_fit_are_refused_even_with_a_right_checksum(folder):
    description, tensors = storage.read_model(folder)
    del description["weights"]
    cases = [(description | {part: None}, tensors) for part in ("settings", "schema", "seen")]
    wider = json.loads(json.dumps(description))
    wider["settings"]["hidden"] += 3
    cases += [(wider, tensors)]
    for name, value in {"scale": [], "centre": ["x"], "closed": 3, "profile": {"low": 0}}.items():
        changed = json.loads(json.dumps(description))
        changed["schema"]["past"][0][name] = value
        cases += [(changed, tensors)]
    widths = tensors["calibration.widths"]
    cases += [(description, tensors | {"calibration.widths": w}) for w in (widths[0], widths / 0)]
    cases += [(description, {n: t for n, t in tensors.items() if n != lost}) for lost in tensors]
    for case in cases:
        storage.write_model(folder, *case, overwrite=True)
        with pytest.raises(InputError, match="do not fit together"):
            Forecaster.load(folder)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        *(("reading", name, 3.5) for name in vars(Spec())),
        *(("reading", "markers", {"y": known}) for known in (None, {"x": "marker"})),
        ("reading", "valid", {"y": [1]}),
        ("reading", "sep", ""),
        ("reading", "date_order", "ddd"),
        *(("grid", "count", count) for count in (0, -1, 10**400, "1")),
        ("grid", "unit", "year"),
        ("grid", "days", []),
        ("grid", "weekmask", "0000000"),
        ("schema", "marks_series", 9),
        ("schema", "season", 10**400),
        ("seen", "until", ""),
        ("summary", "validation_rmse", "low"),
        ("settings", "lr", -1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_forged_value_is_refused_on_loading(folder, part, name, value):
    description, tensors = storage.read_model(folder)
    reading = description["schema"]["reading"]
    (description | {"reading": reading, "grid": reading["grid"]})[part][name] = value
    storage.write_model(folder, description, tensors, overwrite=True)
    with pytest.raises(InputError, match=r"the model in .* is damaged"):
        Forecaster.load(folder)


def test_a_wrong_device_is_not_called_damage(folder):
    with pytest.raises(InputError, match=r"^device 'abacus'"):
        Forecaster.load(folder, device="abacus")
