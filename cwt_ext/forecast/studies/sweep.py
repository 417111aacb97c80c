"""Error and time against one setting at a time. The choice is made on validation rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.evaluation.noise import Ratio
from cwt_ext.forecast.forecaster import Names
from cwt_ext.forecast.models import model_class
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.forecast.report import Page
from cwt_ext.forecast.studies.pages import sweep_page
from cwt_ext.forecast.studies.runs import Scorer
from cwt_ext.forecast.studies.study import Entry, Study
from cwt_ext.tables import Source

_OF_ANY_MODEL = ("window", "calendar", "max_gap")
_OF_NETWORKS = ("batch_size", "hidden", "members", "linear", "lr", "weight_decay", "clip", "epochs")
_OF_CLOCKS = {
    "cwtlstm": ("periods", "dormant"),
    "tpa-cwtlstm": ("periods", "dormant"),
    "cwrnn": ("periods",),
}
_USUAL_VALUES: dict[str, Sequence[Any]] = {
    "batch_size": (16, 32, 64, 128, 256),
    "periods": ((1,), (1, 2, 1), (1, 2, 4), (1, 2, 4, 8)),
    "dormant": ("reset", "hold"),
}


class Sweep(Study):
    """One model, with each setting in `vary` changed while the others stay as given.

    By default these are the window, the batch size, the periods and the dormancy, as far as the
    model has them. Periods and dormancy are tried in every combination.
    """

    name = "sweep"
    brief = ("validation_rmse", "rmse", "seconds")
    full = ("runs", "validation_rmse", "verdict", "rmse", "mae", "large_change_rmse", "seconds")

    def __init__(
        self,
        table: Source,
        target: Names,
        *,
        vary: Mapping[str, Sequence[Any]] | None = None,
        seeds: int = 3,
        bare: bool = False,
        scorer: Scorer | None = None,
        **options: Any,
    ) -> None:
        super().__init__(table, target, seeds, bare, scorer, options)
        self.model = self._settings().model
        allowed = _settings_of(self.model)
        if not vary:
            window = self.task["window"]
            windows = sorted({math.ceil(window * factor) for factor in (0.25, 0.5, 1, 2)})
            usual = {"window": windows} | _USUAL_VALUES
            vary = {name: values for name, values in usual.items() if name in allowed}
        for name, values in vary.items():
            if name not in allowed:
                raise InputError(
                    f"a sweep of {self.model} can vary {', '.join(allowed)}, not {name}"
                )
            if isinstance(values, str) or not len(values):
                raise InputError(f"a sweep needs a list of values for {name}, not {values!r}")
        self.varied = list(vary)
        self.entries = list({entry.name: entry for entry in self._vary(vary)}.values())

    @property
    def best(self) -> Entry:
        """The entry with the least mean error on validation rows. Test rows play no part."""
        return min(self.finished, key=lambda entry: self._validation_errors(entry).mean())

    def runs(self) -> pd.DataFrame:
        """Also the value, in each run, of every setting that the sweep varies."""
        runs = super().runs()
        for name in self.varied:
            values = [
                _text(getattr(e.settings, name)) for e in self.finished for _ in self._jobs(e)
            ]
            runs[name] = values
        return runs

    def summary(self) -> pd.DataFrame:
        """Also how each entry's validation error compares with the best, given the seeds."""
        summary, best = super().summary(), self.best
        least = self._validation_errors(best)

        def verdict(entry: Entry) -> str:
            if entry.settings == best.settings:
                return "best"
            return Ratio.over_seeds(self._validation_errors(entry), least).verdict

        summary["verdict"] = [verdict(entry) for entry in self.finished]
        return summary

    def findings(self) -> list[str]:
        summary, best = self.summary(), self.best
        row = summary.iloc[self.finished.index(best)]
        chosen = ", ".join(f"{n} {_text(getattr(best.settings, n))}" for n in self.varied)
        sentences = [
            f"Best on validation rows: {chosen} (RMSE {row['validation_rmse']:.4g}). "
            f"Its test RMSE, which played no part in the choice, is {row['rmse']:.4g}."
        ]
        verdicts = zip(self.finished, summary["verdict"], strict=True)
        if close := [entry.name for entry, verdict in verdicts if verdict == "within noise"]:
            sentences.append(f"Within the seeds' noise of the best: {'; '.join(close)}.")
        if summary["points"].nunique() > 1:
            sentences.append(
                "Longer windows lose the first rows of a series, so the points differ."
            )
        return sentences + self._caveats()

    def _vary(self, vary: Mapping[str, Sequence[Any]]) -> Iterator[Entry]:
        crossed = "periods" in vary and "dormant" in vary
        for name, values in vary.items():
            if crossed and name == "dormant":
                continue
            for value in values:
                settings = self._settings(**{name: value})
                label = _text(getattr(settings, name))
                # With every period 1 nothing is ever dormant.
                if crossed and name == "periods" and max(settings.periods) > 1:
                    for dormant in vary["dormant"]:
                        settings = self._settings(periods=value, dormant=dormant)
                        yield Entry({"setting": name, "value": f"{label} {dormant}"}, settings)
                else:
                    yield Entry({"setting": name, "value": label}, settings)

    def _validation_errors(self, entry: Entry) -> np.ndarray:
        return np.array([run["scores"]["validation_rmse"] for run in self.runs_of(entry)])

    def _page(self, source: str) -> Page:
        return sweep_page(self, source, self.best)


def _settings_of(model: str) -> tuple[str, ...]:
    of_networks = _OF_NETWORKS if issubclass(model_class(model), Recurrent) else ()
    return (*_OF_ANY_MODEL, *of_networks, *_OF_CLOCKS.get(model, ()))


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
