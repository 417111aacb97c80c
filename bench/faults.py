"""Inject faults and real changes into public data, and count how often the 95% interval holds.

    python bench/faults.py DATA [--models FOLDER] [--only TASK ...]

DATA holds the files named below; docs/results.md says where they are published. Each event starts
again and again in the test rows, lasts two windows, and is scored from its first row until a window
after its last. The truth is the real target: under a fault the clean reading, and under a real
change the changed one. Origins whose horizon holds the unforeseeable start or end of a real change
are left out. The input that fails is the one most correlated with the target.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

from cwt_ext.forecast import Forecaster
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.tables import as_table

# name: the file, the arguments of `Forecaster`, and those of `fit`
TASKS = {
    "air": ("AirQualityUCI.csv", {}, {"target": "CO(GT)", "drop": "NMHC(GT)"}),
    "wind": (
        "gefcom2012_wind_train.csv",
        {"window": 24, "horizon": 4, "split": (9223, 1318, 2636)},
        {"target": "wp1"},
    ),
    "debilt": ("knmi_debilt_hourly_temperature.csv", {"horizon": 12}, {"target": "T"}),
    "column": ("debutanizer_data.txt", {}, {"target": "column_8"}),
    "etth1": ("ETTh1.csv", {"horizon": 24}, {"target": "OT"}),
    "demand": (
        "vic_electricity.csv",
        {"horizon": 24},
        {"target": "Demand", "known": ["Temperature", "Holiday"], "resample": "1h"},
    ),
    "turbine": ("turbine_emission.csv", {"horizon": 0}, {"target": "NOX", "drop": "CO"}),
}


def width(values):
    return values.quantile(0.999) - values.quantile(0.001)


def noise(values):
    return np.random.default_rng(0).uniform(-3, 3, len(values)) * width(values)


# Each gives a column's values during an event, from the clean ones and the rows since it began.
FAULTS = {
    "missing": lambda values, since: values * np.nan,
    "frozen": lambda values, since: values.mask(since > 0).ffill(),
    "reads 0": lambda values, since: values * 0,
    "spike": lambda values, since: values + 3 * width(values) * (since == 0),
    "noise": lambda values, since: values + noise(values),
}
INPUT_FAULTS = {
    "offset": lambda values, since: values + 1.5 * width(values),
    "other unit": lambda values, since: values * 1000,
}
CHANGES = {
    "step": lambda values, since: values + 1.5 * width(values),
    "ramp": lambda values, since: values + 2 * width(values) * ((since + 1) / 24).clip(0, 1),
    "shutdown": lambda values, since: values * 0,
}


def events(frame, target, inputs, feed, is_known, horizon, since):
    """The name of each, the table as it is logged, the true target, and whether it is real."""

    def during(column, change):
        return frame[column].mask(since >= 0, change(frame[column], since))

    for name, fault in FAULTS.items() if horizon else ():
        yield f"target: {name}", frame.assign(**{target: during(target, fault)}), None
    for name, change in CHANGES.items() if horizon else ():
        real = during(target, change)
        yield f"real: target {name}", frame.assign(**{target: real}), real
    if feed is None:
        return
    for name, fault in (FAULTS | INPUT_FAULTS).items():
        if not (is_known and name == "frozen"):  # a plan may stay the same
            yield f"input: {name}", frame.assign(**{feed: during(feed, fault)}), None
    stepped = during(feed, CHANGES["step"])
    # The other inputs stay as they are, so the slope is the one with them held fixed.
    columns = frame[[*inputs, target]]
    covariance = (columns.diff() if horizon else columns).dropna().cov().to_numpy()
    slope = np.linalg.lstsq(covariance[:-1, :-1], covariance[:-1, -1])[0][inputs.index(feed)]
    real = frame[target] + slope * (stepped - frame[feed]).fillna(0)
    yield "real: input step", frame.assign(**{feed: stepped, target: real}), real


def study(model, table, test_rows):
    schema = model.fitted.schema
    window, leads, target = schema.window, np.array(schema.layout.leads), schema.targets[0].name
    start = table.frame.index.astype(str).get_loc(model.describe()["split"]["test"]["start"])
    stop = start + min(test_rows, model.describe()["split"]["test"]["rows"])
    frame = table.frame.iloc[start - 1_000 : stop]
    numeric = [c.name for c in schema.past + schema.known if frame[c.name].nunique() > 32]
    feed = frame[numeric].corrwith(frame[target]).abs().idxmax() if numeric else None
    rows = np.arange(len(frame))
    phase = np.where(rows >= 1_000, (rows - 1_000) % (4 * window + 7), -1)
    since = pd.Series(np.where(phase < 2 * window, phase, -1), frame.index)
    tested = rows[1_000 : len(rows) - leads[-1]]

    def trial(logged, truth, origins):
        data = Dataset(as_table(logged, like=schema.reading), schema, model.settings.torch_device)
        origins = origins if schema.horizon else np.intersect1d(origins, data.estimable())
        outcome = model.outcome(data, origins)
        actual = truth.to_numpy()[origins[:, None] + leads]
        read = ~np.isnan(actual)
        lower, upper = (end[..., 0] for end in outcome.intervals[0.95])
        return {
            "held": ((lower <= actual) & (actual <= upper))[read].mean(),
            "flagged": np.any([np.zeros(len(origins)), *outcome.flags.values()], axis=0).mean(),
            "width": np.median(upper - lower),
            "rmse": np.sqrt(np.mean((outcome.forecast[..., 0] - actual)[read] ** 2)),
        }

    results = {"clean": trial(frame, frame[target], tested)}
    is_known = feed in [column.name for column in schema.known]
    for name, logged, real in events(frame, target, numeric, feed, is_known, schema.horizon, since):
        origins = tested[phase[tested] < 3 * window]
        if real is not None:
            left = 2 * window - phase[origins]
            origins = origins[(left > leads[-1]) | (left <= 0)]
        results[name] = trial(logged, frame[target] if real is None else real, origins)
    results = pd.DataFrame(results).T
    results[["width", "rmse"]] /= results.loc["clean", ["width", "rmse"]]
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", type=Path, help="keep the fitted models here, and reuse them")
    parser.add_argument("--only", nargs="+", choices=TASKS)
    parser.add_argument("--rows", type=int, default=1_200, help="the most test rows of a task")
    parser.add_argument("--set", type=json.loads, default={}, help='settings: {"epochs": 3}')
    options = parser.parse_args()
    found = {}
    for name, (file, settings, roles) in TASKS.items():
        if options.only and name not in options.only:
            continue
        table = as_table(options.data / file, resample=roles.get("resample"))
        folder = options.models and options.models / name
        if folder and folder.exists():
            model = Forecaster.load(folder)
        else:
            model = Forecaster(**settings | options.set).fit(table, **roles)
            if folder:
                model.save(folder)
        found[name] = study(model, table, options.rows)
    titles = {
        "held": "Share of the truth inside the 95% interval",
        "flagged": "Share of origins flagged",
        "width": "Median width of the interval, against clean rows",
        "rmse": "RMSE, against clean rows",
    }
    for measure, title in titles.items():
        shown = pd.DataFrame({name: each[measure] for name, each in found.items()})
        print(f"\n{title}\n{shown.to_string(float_format='{:.3g}'.format, na_rep='')}")
