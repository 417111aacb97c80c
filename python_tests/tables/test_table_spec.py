"""The spec holds every decision, survives JSON and its older form, and a fit reads once."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_table_fuzz import SEEDS
from test_table_series import SALES, historian

from cwt_ext.cli import main
from cwt_ext.tables import Spec, as_table, table

# Settings as release 0.1.0 saved them, a later file, and how that release read it.
FORMAT_1 = json.loads(Path(__file__).with_name("format_1_settings.json").read_text())


def applied(source, spec):
    """The table from the stages' `apply` alone."""
    draft, stages = table._open(source, {"like": spec})
    return table._read(draft, [(lambda _, same: same, apply) for _, apply in stages], spec, spec)


@pytest.mark.parametrize("case", FORMAT_1)
def test_format_1_settings_read_later_rows_as_they_did(read, case):
    settings, later, expected = FORMAT_1[case].values()
    content = later.encode(settings["encoding"] or "utf-8")
    assert read(content, like=settings).to_csv(lineterminator="\n") == expected
    resaved = json.loads(json.dumps(Spec.from_json(settings).to_json()))
    assert Spec.from_json(resaved) == Spec.from_json(settings)


@pytest.mark.slow
def test_applying_a_saved_spec_gives_the_table_that_it_was_inferred_for(tmp_path):
    for text, options in [
        *((text, {}) for text in SEEDS),
        (historian(1).to_csv(), {"pivot": "Tag"}),
    ]:
        (path := tmp_path / "log.csv").write_bytes(text.encode())
        inferred = as_table(path, **options)
        assert Spec.from_json(inferred.settings) == inferred.spec
        pd.testing.assert_frame_equal(applied(path, inferred.spec).frame, inferred.frame)


def test_applying_guesses_nothing(tmp_path):
    (path := tmp_path / "log.csv").write_text("t;x\n01/02/2024;1,500\n02/02/2024;-999\n")
    spec = as_table(path, dayfirst=True, decimal=",").spec
    assert applied(path, spec).frame["x"].dropna().to_dict() == {pd.Timestamp("2024-02"): 1.5}
    other = replace(spec, date_order="mdy", kinds={"x": "decimal point"}, markers={})
    assert applied(path, other).frame["x"].dropna().to_dict() == {
        pd.Timestamp("2024-01-02"): 1500,
        pd.Timestamp("2024-02-02"): -999,
    }


def test_a_table_is_read_again_only_for_other_options():
    first = as_table(SALES, series=["store", "item"])
    assert as_table(first, like=first.spec.using(["sold"])) is first
    assert as_table(first, valid={"sold": (0, 20)}).frame["sold"].max() < 20
    assert as_table(first, like=replace(first.spec, na=("1",))).frame["sold"].min() > 1


@pytest.mark.slow
def test_commands_read_once_and_a_model_remembers_the_options(tmp_path, monkeypatch):
    readings, original = [], table._open
    monkeypatch.setattr(table, "_open", lambda *given: readings.append(1) or original(*given))
    file, out = tmp_path / "sales.csv", tmp_path / "run"
    text = SALES.to_csv(sep=":", index=False, date_format="%j~%y", header=["d", "s", "i", "7"])
    file.write_text("1:2:3:4\n" + text)
    options = "--sep : --skip-rows 1 --header 1 --time-format %j~%y --series s --series i"
    options += " --aggregate sum --absent zero --target 7 --model persistence"
    for command in (
        ["fit", file, *options.split(), "--out", out],
        ["forecast", out, file, "--out", out / "f.csv"],
    ):
        readings.clear()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, command)))
        assert (stop.value.code, len(readings)) == (0, 1)
    forecast = pd.read_csv(out / "f.csv")
    assert forecast["series"].tolist() == ["north/rice", "north/tea", "south/rice", "south/tea"]
    np.testing.assert_allclose(forecast["forecast"], np.array([10, 1, 50, 5]) + 59 / 64, rtol=1e-5)
