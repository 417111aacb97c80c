"""Models as earlier versions saved them. Run this file to write those of a new format."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from forecast_cases import fleet, plant

from cwt_ext.forecast import Forecaster, storage
from cwt_ext.forecast.models import MODELS

SAVED = Path(__file__).parent / "saved"
TINY = {"window": 6, "horizon": 2, "hidden": 5, "members": 2, "epochs": 2, "device": "cpu"}
# name: the table, the settings and the roles
CASES = {
    **{name: ("plant", {"model": name}, {}) for name in MODELS},
    "bare": ("plant", {"linear": False, "calendar": False}, {}),
    "soft_sensor": ("plant", {"horizon": 0}, {}),
    "many_series": ("fleet", {}, {"series": "site", "known": ["plan", "mode"]}),
    "no_times": ("untimed", {"model": "linear"}, {}),
    "monthly": ("monthly", {"model": "linear", "window": None}, {}),
}


def read(name):
    return pd.read_csv(SAVED / f"{name}.csv", parse_dates=["time"] if name != "untimed" else None)


def forecasts(model, table):
    """Back-tested on every twentieth row, and forecast from the end."""
    coming = table
    if model.describe()["columns"]["known"]:
        coming = table.copy()
        coming.loc[table.groupby("site").tail(2).index, ["y", "lead"]] = np.nan
    return pd.concat([model.backtest(table)[::20], model.predict(coming).tail(4)])


def write_tables():
    modes = fleet(200).assign(mode=lambda t: np.where(t["plan"] > 0, "day", "night"))
    tables = {"plant": plant(200).reset_index(), "fleet": modes, "untimed": plant(200, freq=None)}
    tables["monthly"] = plant(120, freq="MS")[["y"]].reset_index()
    for name, table in tables.items():
        if not (SAVED / f"{name}.csv").exists():
            table.to_csv(SAVED / f"{name}.csv", index=False, float_format="%.2f")


if __name__ == "__main__":
    write_tables()
    for name in sys.argv[1:] or CASES:
        table, settings, roles = CASES[name]
        folder = SAVED / f"format_{storage.FORMAT}" / name
        model = Forecaster(**TINY | settings).fit(read(table), "y", **roles)
        model.save(folder)
        frame = forecasts(model, read(table))
        frame.to_csv(folder / "forecast.csv", index=False, float_format="%.9g")
