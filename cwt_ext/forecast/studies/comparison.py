"""Several models on the same test points."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from cwt_ext.forecast.evaluation.baselines import BASELINES
from cwt_ext.forecast.evaluation.noise import ratio
from cwt_ext.forecast.forecaster import Names
from cwt_ext.forecast.models import MODELS
from cwt_ext.forecast.report import Page
from cwt_ext.forecast.studies.pages import comparison_page
from cwt_ext.forecast.studies.runs import Scorer
from cwt_ext.forecast.studies.study import Entry, Study
from cwt_ext.tables import Source

JUDGED = {"rmse": "Over all points", "large_change_rmse": "On the largest tenth of changes"}


class Comparison(Study):
    """Every model, or `models`, on one task. The others are judged against the first.

    The naive forecasts always take part. `bare` takes away the linear path, the calendar and the
    ensemble, so that the cell's own effect shows. `scorer` adds scores of each back-test.
    """

    name = "compare"
    brief = ("rmse", "mae", "direction", "large_change_rmse", "seconds")
    full = (
        *("rmse", "rmse_verdict", "mae", "mape", "r2", "direction"),
        *("large_change_rmse", "large_change_rmse_verdict", "seconds"),
    )

    def __init__(
        self,
        table: Source,
        target: Names,
        *,
        models: Sequence[str] = (),
        seeds: int = 3,
        bare: bool = False,
        scorer: Scorer | None = None,
        **options: Any,
    ) -> None:
        if "model" in options:
            raise TypeError("a comparison takes models=[...], not model")
        super().__init__(table, target, seeds, bare, scorer, options)
        chosen = [models] if isinstance(models, str) else models or MODELS
        self.entries = [
            Entry({"model": model}, self._settings(model=model))
            for model in dict.fromkeys([*chosen, "persistence", "seasonal"])
        ]

    @property
    def reference(self) -> Entry:
        return self.finished[0]

    def summary(self) -> pd.DataFrame:
        """Also, for each judged score, its ratio to the first model's and what that means."""
        summary = super().summary()
        for score in JUDGED:
            blocks = [[run["blocks"][score] for run in self.runs_of(e)] for e in self.finished]
            others = [ratio(own, blocks[0]) for own in blocks[1:]]
            for ending, part in {"": "value", "_low": "low", "_high": "high"}.items():
                summary[f"{score}_ratio{ending}"] = [None, *(getattr(r, part) for r in others)]
            summary[f"{score}_verdict"] = ["", *(other.verdict for other in others)]
        return summary

    def findings(self) -> list[str]:
        summary, first = self.summary(), self.reference.name
        phrases = {
            "better": f"{first} loses to",
            "within noise": f"{first} is within the noise of",
            "worse": f"{first} beats",
            "cannot tell": f"there are too few points to judge {first} against",
        }
        best = summary.sort_values("rmse").iloc[0]
        baselines = self.runs_of(self.reference)[0]["baselines"]
        simple = min(baselines, key=baselines.get)
        sentences = [
            f"The lowest RMSE is that of {best['model']}, {best['rmse']:.4g}. The best simple "
            f"forecast, {BASELINES[simple]}, has {baselines[simple]:.4g}."
        ]
        for score, opening in JUDGED.items():
            models = summary.groupby(f"{score}_verdict")["model"].agg(", ".join)
            clauses = [f"{phrase} {models[v]}" for v, phrase in phrases.items() if v in models]
            sentences.append(f"{opening}, {'; '.join(clauses)}.")
        return sentences + self._caveats()

    def _page(self, source: str) -> Page:
        return comparison_page(self, source)
