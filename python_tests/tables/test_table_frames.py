"""Users' frames, long tables, and reading later rows as earlier ones were read."""

import json

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table

HOURS = pd.date_range("2024-01-01", periods=30, freq="h")
X = np.arange(30) * 0.5
WIDE = pd.DataFrame({"x": X}, HOURS)
LONG = pd.concat(
    [
        pd.DataFrame({"time": HOURS, "site": "west", "x": X}).drop(index=4),
        pd.DataFrame({"time": HOURS[10:], "site": "007", "x": -X[10:]}),
    ]
).sort_values("time")


@pytest.mark.parametrize(
    "frame",
    [
        WIDE,
        WIDE["x"],
        WIDE.reset_index(),
        WIDE.sample(frac=1, random_state=0),
        WIDE.set_axis(HOURS.astype(str)),
        WIDE.set_axis(HOURS.as_unit("ns")),
        WIDE.to_period("h"),
        WIDE.astype("float32"),
        WIDE.astype("Float64"),
        WIDE.astype(str),
        WIDE.reset_index().astype(object),
        WIDE.reset_index().convert_dtypes(dtype_backend="pyarrow"),
        WIDE.assign(when=HOURS),
        pd.DataFrame({"date": HOURS.date, "time": HOURS.time, "x": X}),
        pd.DataFrame({"date": HOURS.normalize(), "time": HOURS - HOURS.normalize(), "x": X}),
    ],
)
def test_forms_of_one_frame(frame):
    before = frame.copy()
    tidy = as_table(frame).frame
    assert list(tidy.index) == list(HOURS)
    assert tidy.to_dict("list") == {"x": X.tolist()}
    tidy.iloc[0, 0] = 99
    assert frame.equals(before) and not frame.attrs


@pytest.mark.parametrize(
    ("frame", "series"), [(LONG, "site"), (LONG, None), (LONG.set_index(["site", "time"]), "site")]
)
def test_long_table(frame, series):
    table = as_table(frame, series=series)
    assert table.spans == {"007": slice(0, 20), "west": slice(20, 50)}
    assert table.frame["site"].tolist() == ["007"] * 20 + ["west"] * 30
    assert list(table.frame.index) == [*HOURS[10:], *HOURS]
    np.testing.assert_equal(table.frame["x"].to_numpy(), [*-X[10:], *X[:4], np.nan, *X[5:]])


def test_series_names_stay_as_written(read):
    frame = read(LONG.replace("west", "7").to_csv(index=False), series="site")
    assert list(as_table(frame).spans) == ["007", "7"]


def test_numbered_series_are_never_blended():
    numbered = LONG.assign(site=(LONG["site"] == "west") + 1)
    with pytest.raises(InputError, match=r"`series=\[.site.\]`"):
        as_table(numbered)
    assert list(as_table(numbered, series="site").spans) == ["1", "2"]


def test_a_label_that_never_repeats_names_no_series():
    remarks = WIDE.set_axis(HOURS.normalize()).assign(remark=[f"r{n}" for n in range(30)])
    with pytest.raises(InputError, match="repeat a time"):
        as_table(remarks)


def test_long_table_without_times():
    table = as_table(pd.DataFrame({"run": list("abab"), "x": [1, 2, 3, 4]}), series="run")
    assert table.frame.index.tolist() == [0, 1, 0, 1]
    assert table.frame["x"].tolist() == [1, 3, 2, 4]


def test_dropped_rows_stay_gaps():
    tidy = as_table(pd.DataFrame({"x": X}).drop(index=[3, 4])).frame
    assert np.flatnonzero(tidy["x"].isna()).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (LONG, {"series": "site", "time": "time"}),
        (pd.DataFrame({"t": [0.0, 2.0, 4.0, 8.0], "x": X[:4]}), {"time": "t"}),
        (LONG.drop(columns="time"), {"series": "site"}),
        (WIDE.assign(x=np.where(X == 3, -999, X), on=X > 4), {"valid": {"x": (1, 12)}}),
        (WIDE.tz_localize("Europe/Berlin"), {"resample": "6h"}),
        (WIDE.assign(code=["1", "b", "c"] * 10).reset_index(), {"time": "none"}),
    ],
)
def test_reading_twice_changes_nothing(frame, options):
    first = as_table(frame, **options)
    like = json.loads(json.dumps(first.settings, allow_nan=False))
    assert as_table(first.frame).settings == first.settings
    for again in ({}, options, {"like": like}):
        second = as_table(first.frame, **again)
        pd.testing.assert_frame_equal(second.frame, first.frame)
        assert (second.grid, second.spans, second.notes) == (first.grid, first.spans, first.notes)
    for rows in (1, 2, 3):
        tail = first.frame.tail(rows)
        pd.testing.assert_frame_equal(as_table(tail, like=like).frame, tail)


def test_a_table_may_be_reshaped_after_reading():
    tidy = as_table(WIDE, valid={"x": (0, 20)}).frame
    assert as_table(tidy.iloc[::3]).grid.step_seconds == 3 * 3600
    assert as_table(tidy * 100).frame["x"].notna().all()
    long = as_table(LONG).frame
    assert as_table(long[long["site"] == "west"].drop(columns="site")).series is None


@pytest.mark.parametrize("step", ["30min", "2h", "D"])
def test_another_step_than_the_models_is_refused(step):
    other = WIDE.set_axis(pd.date_range("2024", periods=30, freq=step))
    with pytest.raises(InputError, match="fitted on a step of 1 hour"):
        as_table(other, like=as_table(WIDE).settings)


def test_times_and_no_times_do_not_mix():
    untimed = WIDE.reset_index(drop=True)
    for frame, model in ((untimed, WIDE), (WIDE, untimed)):
        with pytest.raises(InputError, match="fitted on"):
            as_table(frame, like=as_table(model).settings)


def test_later_rows_come_to_the_models_zone():
    local = WIDE.tz_localize("Europe/Berlin")
    like = as_table(local).settings
    for later in (WIDE, local.tz_convert("UTC")):
        assert as_table(later, like=like).frame.index.hour.tolist() == HOURS.hour.tolist()


@pytest.mark.parametrize("frame", [WIDE[:0], WIDE[[]], WIDE[:1], "log.csv", WIDE * 1j])
def test_unusable_frames(frame):
    with pytest.raises(InputError):
        as_table(frame)
