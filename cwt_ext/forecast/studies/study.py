"""What a comparison and a sweep share: entries, each run over seeds, and the files of results."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.files import replacing
from cwt_ext.forecast.forecaster import Forecaster, Names
from cwt_ext.forecast.models import model_class
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.forecast.models.regression import BoostedTrees
from cwt_ext.forecast.report import Page
from cwt_ext.forecast.report.cells import SHOWN, cell
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.studies.runs import Run, Runner, Scorer
from cwt_ext.forecast.training.ranks import Ranks
from cwt_ext.tables import Source, write_csv

MOST_SEEDS = 1_000
BARE = {"linear": False, "calendar": False, "members": 1}
_LEADING_SCORES = ["rmse", "mae", "mape", "r2", "seconds"]
_SHOWN = SHOWN | {
    "runs": ("runs", "{}"),
    "validation_rmse": ("validation RMSE", "{:.4g}"),
    "verdict": ("verdict", "{}"),
    "rmse_verdict": ("vs first", "{}"),
    "large_change_rmse_verdict": ("vs first there", "{}"),
    "seconds": ("seconds", "{:.1f}"),
    "cpu_seconds": ("CPU seconds", "{:.1f}"),
}
_WITHOUT_SPREAD = ("mae", "bias", "mape", "r2", "direction", "seconds", "cpu_seconds")

Folder = str | os.PathLike[str]
RunCallback = Callable[[str, Run], None]
"""Called after each run, with a line that says which it was."""


@dataclass(frozen=True)
class Entry:
    """A row of a study's summary. `labels` are its first columns."""

    labels: dict[str, str]
    settings: Settings

    @property
    def name(self) -> str:
        return " ".join(self.labels.values())


class Study(ABC):
    """`options` are the keyword arguments of `Forecaster` and of its `fit`."""

    name: ClassVar[str]  # of its files
    brief: ClassVar[tuple[str, ...]]  # the columns of its table that fit a terminal
    full: ClassVar[tuple[str, ...]]
    entries: list[Entry]

    def __init__(
        self,
        table: Source,
        target: Names,
        seeds: int,
        bare: bool,
        scorer: Scorer | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(seeds, int) or not 1 <= seeds <= MOST_SEEDS:
            raise InputError(f"seeds must be a count from 1 to {MOST_SEEDS:,}, not {seeds!r}")
        self.seeds = seeds
        names = {field.name for field in fields(Settings)}
        self._given = (BARE if bare else {}) | {n: v for n, v in options.items() if n in names}
        roles = {n: v for n, v in sorted(options.items()) if n not in names}
        self._runner = Runner(table, {"target": target, **roles}, scorer)
        self._results: dict[Settings, Run] = {}
        # This refuses a task that no model could do, and settles the window.
        self.task = self._runner.fit(self._settings(model="persistence")).describe()
        self._given["window"] = self.task["window"]

    @abstractmethod
    def findings(self) -> list[str]:
        """What the results show, in sentences."""

    @abstractmethod
    def _page(self, source: str) -> Page: ...

    def run(
        self,
        folder: Folder | None = None,
        progress: RunCallback | None = None,
        ranks: Ranks | None = None,
    ) -> Self:
        """Make the runs, which `ranks` share. Those kept under `folder` are not made again."""
        ranks = ranks or Ranks()
        if len(set(ranks.all_gather(self._fingerprint()))) > 1:
            raise InputError("the ranks were given different data or settings")
        planned = {job: entry for entry in self.entries for job in self._jobs(entry)}
        # Seed by seed, so that a machine whose load drifts slows every entry alike.
        jobs = sorted(planned, key=lambda job: job.seed)
        kept = None if folder is None else Path(folder) / "runs"

        def work(job: Settings) -> Run:
            run = self._runner.run(job, kept)
            if progress:
                count = f"{jobs.index(job) + 1}/{len(jobs)}"
                progress(f"[{count}] {planned[job].name}, seed {job.seed}", run)
            return run

        self._results = dict(zip(jobs, ranks.share(work, jobs), strict=True))
        if not self.finished:
            raise InputError(next(iter(self.skipped.values())))
        return self

    def runs_of(self, entry: Entry) -> list[Run]:
        if not self._results:
            raise InputError("the study has no results yet: call run()")
        return [self._results[job] for job in self._jobs(entry)]

    @property
    def skipped(self) -> dict[str, str]:
        """Entries that failed, and why. One failed seed is enough: the rest would flatter it."""
        runs = ((entry.name, run) for entry in self.entries for run in self.runs_of(entry))
        return {name: run["error"] for name, run in runs if "error" in run}

    @property
    def finished(self) -> list[Entry]:
        skipped = self.skipped
        return [entry for entry in self.entries if entry.name not in skipped]

    def runs(self) -> pd.DataFrame:
        """A row for each entry and seed. A model that draws no random numbers has one."""
        rows = [
            entry.labels | {"seed": job.seed} | dict.fromkeys(_LEADING_SCORES) | run["scores"]
            for entry in self.finished
            for job, run in zip(self._jobs(entry), self.runs_of(entry), strict=True)
        ]
        return pd.DataFrame(rows).astype(dict.fromkeys(self._score_names(), float))

    def summary(self) -> pd.DataFrame:
        """A row for each entry: every score's mean over seeds, and its standard deviation."""
        groups = self.runs().groupby(list(self.entries[0].labels), sort=False)
        columns = {"runs": groups.size(), "points": groups["points"].first()}
        for name in self._score_names():
            columns |= {name: groups[name].mean(), f"{name}_sd": groups[name].std()}
        return pd.DataFrame(columns).reset_index()

    def table(self, brief: bool = False) -> pd.DataFrame:
        """The summary as text, to read: mean ± standard deviation over seeds."""
        summary = self.summary()
        further = [name for name in self._score_names() if name not in _SHOWN]
        cells = summary[list(self.entries[0].labels)].copy()
        for name in [*(self.brief if brief else self.full), *further]:
            heading, form = _SHOWN.get(name, (name, "{:.4g}"))
            spreads = summary.get(f"{name}_sd") if name not in _WITHOUT_SPREAD else None
            cells[heading] = [cell(mean, form) for mean in summary[name]]
            if spreads is not None:
                cells[heading] += ["" if pd.isna(sd) else f" ± {sd:.2g}" for sd in spreads]
        return cells

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(f"{self.name}.{ending}" for ending in ("json", "csv", "html"))

    def is_saved_in(self, folder: Folder) -> bool:
        """Whether the results in `folder` are of this very study, so that nothing is lost."""
        try:
            saved = json.loads((Path(folder) / self.files[0]).read_bytes())
            return bool(saved["fingerprint"] == self._fingerprint())
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def save(self, folder: Folder, source: str = "a table", *, overwrite: bool = False) -> None:
        """Write the summary, the runs and the report. `source` names the data in them."""
        paths = [Path(folder) / name for name in self.files]
        if any(map(os.path.lexists, paths)) and not (overwrite or self.is_saved_in(folder)):
            raise InputError(f"{folder} holds another study; pass `overwrite=True` to replace it")
        summary = self.summary().astype(object)
        rows = summary.where(summary.notna(), None).to_dict("records")
        for row, entry in zip(rows, self.finished, strict=True):
            row["settings"] = asdict(entry.settings)
            row["choices"] = [run["choices"] for run in self.runs_of(entry)]
        content = {
            "source": source,
            "fingerprint": self._fingerprint(),
            **{name: self.task[name] for name in ("columns", "window", "horizon", "split")},
            "findings": self.findings(),
            "summary": rows,
            "skipped": self.skipped,
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        with replacing(paths[0]) as path:
            path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        with replacing(paths[1]) as path:
            write_csv(self.runs(), path)
        with replacing(paths[2]) as path:
            self._page(source).write(path)

    def _settings(self, **changes: Any) -> Settings:
        return Forecaster(**self._given | changes).settings

    def _jobs(self, entry: Entry) -> list[Settings]:
        first = entry.settings
        count = self.seeds if is_seeded(first.model) else 1
        return [replace(first, seed=first.seed + number) for number in range(count)]

    def _score_names(self) -> list[str]:
        scores = self.runs_of(self.finished[0])[0]["scores"]
        return [name for name in scores if name != "points"]

    def _fingerprint(self) -> str:
        entries = [asdict(entry) for entry in self.entries]
        return self._runner.fingerprint(entries, self.seeds)

    def _caveats(self) -> list[str]:
        caveats = [f"Skipped {name}: {why}." for name, why in self.skipped.items()]
        if self.seeds == 1 and any(is_seeded(entry.settings.model) for entry in self.finished):
            caveats.append("With one seed, the noise from seeds is unknown and is not counted.")
        return caveats


def is_seeded(model: str) -> bool:
    return issubclass(model_class(model), Recurrent | BoostedTrees)
