"""Exports from historians and running loggers, which look tidier than they are."""

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import InputError, as_table

HOURS = pd.date_range("2024-03-01", periods=40, freq="h")


def tags(name):
    parts = [
        pd.DataFrame({"time": HOURS + pd.Timedelta(minutes=late), name: tag, "value": level})
        for tag, late, level in (("TI101", 0, 20.0), ("PI200", 30, 1000.0))
    ]
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("frame", [tags("TagName").sort_values("time"), tags("what")])
def test_tags_with_their_own_times_are_not_blended(frame):
    name = frame.columns[1]
    with pytest.raises(InputError, match=f"`series={name!r}`"):
        as_table(frame, resample="2h")
    apart = as_table(frame, series=name, resample="2h").frame
    assert set(apart["value"]) == {20, 1000}
    together = as_table(frame, series="none")
    again = pd.concat([frame, frame.assign(value=0.0)])
    assert set(as_table(again, like=together.settings).frame["value"]) == {10, 500}


def test_labels_that_alternate_are_just_an_input():
    assert as_table(tags("shift").sort_values("time")).series is None


def test_signals_with_their_own_time_columns_must_line_up(read):
    frame = pd.DataFrame({"A time": HOURS, "A": np.arange(40.0), "B time": HOURS, "B": 1.5})
    frame["B time"] += pd.Timedelta(seconds=2)
    assert list(read(frame.to_csv(index=False))) == ["A", "B"]
    frame["B time"] = pd.date_range(HOURS[0], periods=40, freq="2h")
    with pytest.raises(InputError, match="its own times"):
        read(frame.to_csv(index=False))
    assert len(read(frame.to_csv(index=False), time="A time")) == 40


def test_a_column_of_each_row_s_day_is_no_signal_s_time(read):
    frame = pd.DataFrame({"time": HOURS, "A": np.arange(40.0), "day": HOURS.date, "B": 1.5})
    assert list(read(frame.to_csv(index=False))) == ["A", "B"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_line_that_the_logger_is_still_writing_is_left_out(read, separator):
    text = pd.DataFrame({"temp": 1034.5, "fan": 7.5}, HOURS).to_csv(sep=separator).rstrip()
    assert len(read(text)) == 40
    cut = read(text[:-8])
    assert cut["temp"].tolist() == [1034.5] * 39
    assert "cut short" in " ".join(as_table(cut).notes)
