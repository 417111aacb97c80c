"""Missing markers, ranges and kinds of column."""

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table, column_kind
from cwt_ext.tables.summary import autocorrelation, find_cycle

SPOTS = [0, 50, 51, 52, 200, 333, 700, 701]


def noise(mean, spread, size=1000):
    return np.random.default_rng(0).normal(mean, spread, size).round(1)


def marked(values, marker):
    values = values.copy()
    values[SPOTS] = marker
    return pd.DataFrame({"x": values})


def missing_rows(frame, **options):
    return np.flatnonzero(as_table(frame, **options).frame["x"].isna()).tolist()


@pytest.mark.parametrize(
    ("mean", "spread", "marker"),
    [
        (2, 1, -200),
        (1000, 300, -200),
        (-70, 3, -999),
        (0, 10, -99.9),
        (0, 10, np.float32(-999.9)),
        (180, 50, 999),
        (850, 10, 9999),
        (5, 0, -9999),
        (5, 1, 3.4e38),
        (5, 1, -np.inf),
    ],
)
def test_markers_need_no_option(mean, spread, marker):
    assert missing_rows(marked(noise(mean, spread), marker)) == SPOTS


@pytest.mark.parametrize(
    "values",
    [
        noise(1000, 6).round(),
        noise(0, 150, 20_000).round(),
        noise(0, 150).clip(-200, 200),
        np.arange(2000.0),
        np.arange(0.0, -1200, -1),
        np.random.default_rng(0).choice([0.0, -100, -200, -300], 500),
    ],
    ids=["pressure", "net power", "at its limit", "counter", "ramp", "set points"],
)
def test_real_readings_that_look_like_markers_stay(values):
    assert np.isin(values, [999, -200]).any()
    assert missing_rows(pd.DataFrame({"x": values})) == []


def test_a_doubtful_marker_asks():
    frame = marked(noise(0, 150), -200)
    with pytest.raises(InputError, match=r"`na=-200` .* `keep=-200`"):
        as_table(frame)
    assert missing_rows(frame, na=-200) == SPOTS
    assert missing_rows(frame, keep=[-200]) == []
    assert missing_rows(frame.assign(y=marked(noise(5, 1), -200)["x"])) == SPOTS


def test_later_rows_do_not_change_earlier_ones():
    frame = marked(noise(20, 5), -200)
    changed = frame.copy()
    changed.loc[400:, "x"] = noise(0, 500, 600)
    pd.testing.assert_frame_equal(as_table(changed).frame[:400], as_table(frame).frame[:400])


def test_later_markers_never_turn_earlier_readings_into_gaps():
    frame = pd.DataFrame({"x": noise(1000, 150, 3000).round(), "y": noise(2, 1, 3000)})
    frame.loc[300, "x"] = 999
    frame[2500:] = 999
    with pytest.raises(InputError, match="'x', 999 could be a reading"):
        as_table(frame)
    assert missing_rows(frame, unused="x") == []


def test_a_marker_near_the_readings_is_settled_by_another_column():
    sunshine = marked(noise(400, 300).clip(0, 800), 999)
    assert missing_rows(sunshine.assign(y=np.roll(marked(noise(5, 1), 999)["x"], 5))) == SPOTS


@pytest.mark.parametrize("marker", [-1000, -1, 1e9, 1 / 3])
def test_a_logger_s_own_marker_is_asked_about(marker):
    frame = marked(noise(900, 5), marker)
    with pytest.raises(InputError, match="could be a reading") as raised:
        as_table(frame)
    shown = str(raised.value).split("`na=")[1].split("`")[0]
    assert missing_rows(frame, na=shown) == SPOTS
    assert missing_rows(frame, keep=[float(shown)]) == []


def test_stops_and_one_long_excursion_are_readings():
    assert missing_rows(marked(noise(900, 5), 0)) == []
    assert missing_rows(pd.DataFrame({"x": [*noise(900, 5), *[1e6] * 50]})) == []


def test_named_markers_add_to_those_of_the_fit():
    settings = as_table(marked(noise(20, 5), -1), na=-1).settings
    later = pd.DataFrame({"x": [-1.0, -5.0, 3.0]})
    assert missing_rows(later, like=settings, na=-5) == [0, 1]
    assert missing_rows(later, like=settings, keep=-1) == []


def test_a_short_frame_gets_the_verdicts_of_the_long_one():
    settings = as_table(marked(noise(20, 5), 999)).settings
    assert missing_rows(pd.DataFrame({"x": [999.0, 999.0]}), like=settings) == [0, 1]
    settings = as_table(pd.DataFrame({"x": np.arange(0.0, -300, -1)})).settings
    assert missing_rows(pd.DataFrame({"x": [0.0, -200.0]}), like=settings) == []


def test_words_among_numbers_are_missing_and_reported(read):
    cells = ["1.5", "Bad Data", "#-1", "2", "Shutdown", "#DIV/0!", "3", "", "<0.1", "4"]
    table = as_table(read("x,y\n" + "".join(f"{cell},#-1\n" for cell in cells)))
    assert table.frame["x"].dropna().to_dict() == {0: 1.5, 3: 2, 6: 3, 9: 4}
    assert column_kind(table.frame["y"]) == "empty"
    assert any("'#-1', 'Bad Data'" in note for note in table.notes)


def test_a_column_that_is_mostly_a_status_word_is_still_numbers():
    cells = ["Shutdown"] * 80 + [str(n / 4) for n in range(20)]
    assert as_table(pd.DataFrame({"x": cells})).frame["x"].sum() == 47.5


def test_a_valid_range_and_named_markers():
    frame = pd.DataFrame({"x": [1.0, -5, 0, 30, 7], "state": ["a", "?!", "b", "a", "b"]})
    assert missing_rows(frame, valid={"x": (0, 10)}) == [1, 3]
    assert missing_rows(frame, valid={"x": (None, 10)}, na=["0"]) == [2, 3]
    assert as_table(frame, na="?!").frame["state"].isna().tolist() == [0, 1, 0, 0, 0]
    for valid in ({"y": (0, 1)}, {"state": (0, 1)}, {"x": (2, 1)}, {"x": 5}):
        with pytest.raises(InputError, match="valid"):
            as_table(frame, valid=valid)


def test_kinds():
    rows = np.arange(500)
    frame = pd.DataFrame(
        {
            "number": np.sin(rows),
            "hour": rows % 24,
            "spike": (rows == 499) * 50.0,
            "boolean": np.where(rows % 3, "TRUE", "false"),
            "text": [f"Line {n % 3}" for n in rows],
            "constant": "kiln",
            "counter": rows + 17,
            "empty": None,
        }
    )
    tidy = as_table(frame).frame
    kinds = {name: column_kind(tidy[name]) for name in tidy}
    assert kinds == {name: name for name in frame} | {"hour": "number", "spike": "number"}
    assert tidy["boolean"].tolist() == (rows % 3 > 0).tolist()


def test_a_slip_in_a_label_is_mended():
    labels = ["run"] * 30 + ["Run.", " run ", "ｒｕｎ", "None", "a", "A"]
    tidy = as_table(pd.DataFrame({"state": labels})).frame["state"]
    assert tidy.value_counts().to_dict() == {"run": 33, "None": 1, "a": 1, "A": 1}


def test_autocorrelation_matches_pandas_across_gaps():
    values = pd.Series(np.sin(np.arange(3000) * 2 * np.pi / 24) + noise(0, 0.3, 3000), name="x")
    values[np.random.default_rng(1).random(3000) < 0.2] = np.nan
    correlation = autocorrelation(as_table(values), "x", 100)
    np.testing.assert_allclose(correlation, [values.autocorr(n) for n in range(101)], atol=0.03)
    assert find_cycle(values.to_numpy(), 100) == 24


def test_a_cycle_is_found_on_a_wandering_level_but_not_in_the_wandering():
    walk = np.random.default_rng(0).normal(0, 0.15, 5000).cumsum()
    assert find_cycle(walk + np.sin(np.arange(5000) * 2 * np.pi / 24), 1000) == 24
    assert find_cycle(walk, 1000) is None
