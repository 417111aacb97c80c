"""One run of a study: fit, back-test, and keep what the study needs as plain JSON."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from cwt_ext import __version__
from cwt_ext.errors import InputError
from cwt_ext.forecast.evaluation.baselines import fair_baselines
from cwt_ext.forecast.evaluation.noise import block_errors, time_blocks
from cwt_ext.forecast.evaluation.scores import PointScores, large_changes
from cwt_ext.forecast.files import replacing
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.models import model_class
from cwt_ext.forecast.models.classical import Classical
from cwt_ext.forecast.settings import Settings
from cwt_ext.tables import Source, as_table, local_time

Run = dict[str, Any]
"""`scores` and more, or `error` alone if the model could not do the task."""

Scorer = Callable[[pd.DataFrame], Mapping[str, float]]
"""Further scores of a back-test."""

_CURVE_POINTS = 120


class Runner:
    """Runs models on one table. `roles` are the further arguments of `Forecaster.fit`."""

    def __init__(self, table: Source, roles: dict[str, Any], scorer: Scorer | None) -> None:
        self.roles = {name: roles[name] for name in ("target", "known", "drop") if name in roles}
        reading = {name: value for name, value in roles.items() if name not in self.roles}
        self.table = as_table(table, **{"unused": roles.get("drop")} | reading)
        self.scorer = scorer
        self._task = [__version__, self.table.digest, self.table.settings, roles]

    def fingerprint(self, *details: Any) -> str:
        """It changes with the table, the task, the package's version and `details`."""
        text = json.dumps([self._task, details], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:20]

    def fit(self, settings: Settings) -> Forecaster:
        return Forecaster(**asdict(settings)).fit(self.table, **self.roles)

    def run(self, settings: Settings, folder: Path | None) -> Run:
        """A run that `folder` holds is not made again, unless a scorer needs its back-test."""
        if folder is None or self.scorer:
            return self._attempt(settings)
        path = folder / f"{self.fingerprint(asdict(settings))}.json"
        try:
            return {**json.loads(path.read_bytes()), "reused": True}
        except (FileNotFoundError, ValueError):
            run = self._attempt(settings)
        if "error" not in run:
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_text(json.dumps(run), encoding="utf-8")
        return run

    def _attempt(self, settings: Settings) -> Run:
        try:
            if issubclass(model := model_class(settings.model), Classical):
                model.library()  # its import is no part of the model's time
            started, cpu_started = time.perf_counter(), time.process_time()
            forecaster = self.fit(settings)
            backtest = forecaster.backtest(self.table)
        except InputError as error:
            return {"error": str(error)}
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        description = forecaster.describe()
        further = self.scorer(backtest) if self.scorer else {}
        large, block = large_changes(backtest), time_blocks(backtest)
        points = PointScores(backtest, large)
        errors = (backtest["forecast"] - backtest["actual"]).to_numpy()
        return {
            "scores": {
                **points.of("forecast"),
                "validation_rmse": description["validation_rmse"],
                "seconds": seconds,
                "cpu_seconds": cpu_seconds,
                "points": len(backtest),
                **{name: float(value) for name, value in further.items()},
            },
            "baselines": {name: points.of(name)["rmse"] for name in fair_baselines(backtest)},
            "choices": description["choices"],
            "rmse_by_step": _rmse_by(backtest, "step"),
            "rmse_by_target": _rmse_by(backtest, "target"),
            "blocks": {
                "rmse": block_errors(block, errors),
                "large_change_rmse": block_errors(block[large], errors[large]),
            },
            "curve": _curve(backtest),
        }


def _rmse_by(backtest: pd.DataFrame, column: str) -> dict[str, float]:
    squares = (backtest["forecast"] - backtest["actual"]) ** 2
    means = squares.groupby(backtest[column], observed=True).mean()
    return {str(name): float(mean**0.5) for name, mean in means.items()}


def _curve(backtest: pd.DataFrame) -> dict[str, Any]:
    """The earliest forecasts of the first target around its largest change, whatever the model."""
    rows = backtest
    for column in backtest.columns.intersection(["target", "series"]):
        rows = rows[rows[column] == rows[column].iloc[0]]
    rows = rows.drop_duplicates("time").sort_values("time")
    largest = int((rows["actual"] - rows["persistence"]).abs().to_numpy().argmax())
    start = max(0, min(largest - _CURVE_POINTS // 2, len(rows) - _CURVE_POINTS))
    rows = rows.iloc[start : start + _CURVE_POINTS]
    local = local_time(pd.Index(rows["time"]))
    return {
        "target": str(rows["target"].iloc[0]),
        "time": (rows["time"] if local is None else local.astype(str)).tolist(),
        "actual": rows["actual"].tolist(),
        "forecast": rows["forecast"].tolist(),
    }
