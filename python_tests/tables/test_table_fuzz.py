"""Damaged files either read or get a one-line InputError. CWT_FUZZ_ROUNDS runs it for longer."""

import json
import os
import random

import pandas as pd
import pytest
from test_table_files import CLEAN, SAVED

from cwt_ext.tables import InputError, as_table
from cwt_ext.tables.summary import summarise

ROUNDS = int(os.environ.get("CWT_FUZZ_ROUNDS", "150"))
FIELDS = CLEAN.index.strftime
SEEDS = [
    *SAVED.values(),
    CLEAN.to_csv(index=False),
    CLEAN.tz_localize("UTC").tz_convert("Europe/Berlin").to_csv(),
    CLEAN.set_axis(FIELDS("%d/%m/%y %I:%M %p")).to_csv(),
    CLEAN.set_axis(FIELDS("%d %b %Y %H:%M CET")).to_csv(),
    CLEAN.set_axis(FIELDS("%Y%m%d%H")).to_csv(),
    CLEAN.set_axis(FIELDS("%H:%M")).to_csv(),
    CLEAN.set_axis(CLEAN.index.asi8 // 10**6).to_csv(index_label="time"),
    CLEAN.set_axis([n / 10 for n in range(48)]).to_csv(index_label="t"),
    CLEAN.set_axis(pd.bdate_range("2024", periods=48)).to_csv(),
    CLEAN.set_axis(pd.date_range("2024", periods=48, freq="ME")).to_csv(),
    CLEAN.assign(year=2024, month=3, day=FIELDS("%d"), hour=FIELDS("%H")).to_csv(index=False),
    pd.concat([CLEAN.assign(site=site, on=True) for site in "ab"]).to_csv(),
    CLEAN.assign(date=FIELDS("%F"), period=CLEAN.index.hour + 1).to_csv(index=False),
    CLEAN.set_axis(pd.date_range("2024", periods=48, freq="SMS")).to_csv(),
    CLEAN[["flow"]].to_csv(index=False),
    pd.concat({"a": CLEAN, "b": CLEAN}, axis=1).to_csv(),
]
SPLINTERS = [
    *',;\t"\n\r .:-/+#%\0é温０²T',
    *("", "-999", "9999", "1e999", "9" * 25, "nan", "Total", "PM", "+25:00", "Z", "0000", "24:00"),
]
OPTIONS = [
    *({},) * 10,
    *({"time": name} for name in ("time", "flow", "none", ["time", "temp"])),
    *({"resample": step} for step in ("2h", "1D", "1W", "1MS")),
    {"series": "temp"},
    {"timezone": "America/Santiago"},
    {"decimal": ","},
    {"dayfirst": False},
    *({"header": count} for count in (0, 1, 2)),
    *({"sep": sep, "skip_rows": 1} for sep in ", "),
    *({"time_format": pattern} for pattern in ("%Y-%m-%d %H:%M:%S", "%Y-%m-%d %H:%M:%S%z")),
    *({"absent": "zero", "resample": step} for step in (None, "1D")),
    {"series": ["site", "on"], "absent": "zero"},
    {"pivot": "site"},
    {"pivot": "temp", "resample": "2h", "aggregate": "last"},
    {"aggregate": "sum"},
    {"like": as_table(CLEAN).settings},
]


def damaged(text, rng):
    for _ in range(rng.choice([1, 1, 2, 5, 30])):
        at, kind = rng.randrange(len(text) + 1), rng.random()
        if kind < 0.6:
            text = text[:at] + rng.choice(SPLINTERS) + text[at + rng.choice([0, 1, 4]) :]
        elif kind < 0.75:
            text = text.replace(text[at : at + rng.choice([1, 2, 4])] or "x", rng.choice(SPLINTERS))
        elif kind < 0.85:
            text = text[: at // rng.choice([1, 10])]
        else:
            text = text[:at] + text[rng.randrange(len(text) + 1) :]
    return text[:20_000]


@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_only_clear_errors(read):
    readable = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        try:
            frame = read(damaged(rng.choice(SEEDS), rng), **rng.choice(OPTIONS))
        except InputError as error:
            assert "\n" not in str(error), seed
            continue
        table = as_table(frame)
        pd.testing.assert_frame_equal(table.frame, frame, obj=f"seed {seed}")
        json.dumps(summarise(table), allow_nan=False)
        assert len(table.grid.after(frame.index[-1], 2)) == 2
        readable += 1
    assert readable > ROUNDS / 4
