"""A simulated cement grate cooler, for trying the package without a file."""

import numpy as np
import pandas as pd

SOURCE = "Simulated grate cooler (made-up data, not a real plant)"
TARGET = "secondary_air_temp"


def simulate_grate_cooler(rows: int = 4000, seed: int = 0) -> pd.DataFrame:
    """One-minute readings from a toy model of a clinker cooler. No real plant is behind them.

    Clinker from the kiln builds a bed, the grate carries it away, and fans blow air through it.
    The air returns to the kiln hotter when the bed is deep and hot and the flow is low, some
    minutes late. Operators move set points in steps, and now and then coating falls from the
    kiln wall, which makes the sudden changes.
    """
    random = np.random.default_rng(seed)

    def set_point(mean: float, spread: float, minutes: int) -> np.ndarray:
        changes = np.cumsum(random.random(rows) < 1 / minutes)
        return mean + spread * random.uniform(-1, 1, changes[-1] + 1)[changes]

    def lagged(values: np.ndarray, minutes: float, delay: int = 0) -> np.ndarray:
        smooth = pd.Series(values).ewm(alpha=1 / minutes, adjust=False).mean()
        return smooth.shift(delay).bfill().to_numpy()

    feed = set_point(220, 20, 90)
    grate_speed = set_point(12, 2.5, 35)
    fan_flow = set_point(95, 14, 25)
    coating_fall = 260 * (random.random(rows) < 1 / 70)
    clinker_temp = 1380 + lagged(random.normal(0, 120, rows), 40)
    discharge = lagged(feed, 6, delay=8) + lagged(coating_fall, 5)
    bed_depth = lagged(33 * discharge / grate_speed, 6, delay=2)
    recovered = 1 - np.exp(-0.24 * bed_depth / fan_flow)
    air_temp = lagged(30 + recovered * (clinker_temp - 30), 4, delay=3)

    readings = {
        "kiln_feed": (feed, 1.0),
        "kiln_current": (2.1 * discharge, 3.0),
        "clinker_temp": (clinker_temp, 4.0),
        "grate_speed": (grate_speed, 0.05),
        "fan_flow": (fan_flow, 0.5),
        "under_grate_pressure": (bed_depth * fan_flow**2 / 1e6, 0.04),
        TARGET: (air_temp, 1.0),
    }
    return pd.DataFrame(
        {
            name: values + random.normal(0, noise, rows)
            for name, (values, noise) in readings.items()
        },
        index=pd.date_range("2024-01-01", periods=rows, freq="min", name="time"),
    ).round(2)
