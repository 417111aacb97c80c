"""Frames written as CSV."""

import io

import numpy as np
import pandas as pd
import pytest

from cwt_ext.tables import write_csv


def test_csv_gives_back_the_same_values(monkeypatch):
    monkeypatch.setattr("cwt_ext.tables.io.export._BLOCK_CELLS", 10)
    frame = pd.DataFrame(
        {
            "time": pd.date_range("2021-10-31", periods=6, freq="h", tz="Europe/Berlin", unit="us"),
            "a,b": [0.1 + 0.2, np.nan, 1e-300, -1e22, 5.0, np.pi],
            "text": ['say "hi"', "x;=1", None, "温度", "a,b", "two\nlines"],
            "step": range(6),
        }
    )
    write_csv(frame, stream := io.StringIO())
    back = pd.read_csv(
        io.StringIO(stream.getvalue()), converters={"a,b": lambda c: float(c or "nan")}
    )
    back["time"] = pd.to_datetime(back["time"], utc=True).dt.tz_convert("Europe/Berlin")
    pd.testing.assert_frame_equal(back, frame, check_exact=True, check_dtype=False)
    assert '"x;=1"' in stream.getvalue()


def test_csv_keeps_text_as_text():
    cells = ["=1+1", "+x", "-y", "@z", " =a", "b\r=c", "plain"]
    frame = pd.DataFrame({"=name": cells, "kind": pd.Categorical(cells), "x": -1.5})
    write_csv(frame, stream := io.StringIO())
    back = pd.read_csv(io.StringIO(stream.getvalue()))
    safe = ["'=1+1", "'+x", "'-y", "'@z", "' =a", "b\n=c", "plain"]
    assert back.to_dict("list") == {"'=name": safe, "kind": safe, "x": [-1.5] * 7}


@pytest.mark.parametrize("step", ["D", "min", "250ms"])
@pytest.mark.parametrize("start", ["1700-01-01", "2024-02-28"])
def test_times_are_written_as_python_prints_them(start, step):
    times = pd.date_range(start, periods=5, freq=step)
    write_csv(pd.DataFrame({"time": times}), stream := io.StringIO())
    assert stream.getvalue().splitlines() == ["time", *map(str, times.to_pydatetime())]
