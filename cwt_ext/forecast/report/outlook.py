"""What is coming, for a report: the forecast of one series, or of many and their total."""

import math
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from cwt_ext.errors import InputError
from cwt_ext.forecast.evaluation.scores import interval_levels, scores_by
from cwt_ext.forecast.evaluation.verdict import number
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.report.cells import against, label
from cwt_ext.forecast.report.charts import Chart, Line, line_chart
from cwt_ext.forecast.report.page import Page
from cwt_ext.tables import Source, Table

_LATEST_ESTIMATES = 170
_SERIES_DRAWN = 4  # of the largest, and of the worst
_SERIES_SHOWN, _MOST_SERIES_LISTED = 10, 2_000


@dataclass(frozen=True)
class Outlook:
    """What `predict` gives for a table, with its warnings or its reason to refuse."""

    table: Table
    forecast: pd.DataFrame
    doubts: list[str]
    history: int  # rows drawn before a forecast

    @classmethod
    def of(cls, forecaster: Forecaster, table: Table, lab: Source | None) -> Self:
        task = forecaster.describe()
        given: Source = table
        # A soft sensor estimates every row that it is given, but only lab values need them all.
        if not task["horizon"] and lab is None:
            rows = _last_rows(table, table.spans, task["window"] + _LATEST_ESTIMATES)
            given = table.frame.iloc[rows]
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
            try:
                forecast = forecaster.predict(given, lab=lab)
                doubts = [str(warning.message) for warning in raised]
            except InputError as error:
                forecast, doubts = pd.DataFrame({"target": []}), [f"no forecast: {error}"]
        if not task["horizon"]:
            keys = forecast.columns.intersection(["target", "series"]).tolist()
            forecast = forecast.groupby(keys, observed=True).tail(_LATEST_ESTIMATES)
        history = max(24, 5 * task["horizon"], min(3 * task["season"], 12 * task["horizon"]))
        return cls(table, forecast, doubts, history)

    def add_forecast(self, page: Page, target: str, backtest: pd.DataFrame) -> None:
        """Of the one series, or of the total. `backtest` is the target's own."""
        rows = self.forecast[self.forecast["target"] == target]
        if rows.empty:
            return
        if self.table.series is not None:
            self._add_total(page, target, rows, backtest)
            return
        page.text(_in_words(target, rows), "lead")
        page.charts(self._chart("", target, [None], rows, wide=True))
        with page.folded("The values"):
            page.table(_values(rows))

    def add_series(self, page: Page, target: str, backtest: pd.DataFrame, simple: str) -> None:
        """Each series' forecast, and its back-test beside that of the baseline `simple`."""
        rows = self.forecast[self.forecast["target"] == target]
        tested = {scores["series"]: scores for scores in scores_by("series", backtest, [simple])}
        if rows.empty:
            page.table(
                pd.DataFrame({"series": n} | against(s, s[simple]) for n, s in tested.items())
            )
            return
        groups = rows.groupby("series", observed=True)
        sizes = groups["forecast"].mean().sort_values(key=abs, ascending=False)

        def draw(title: str, names: list[Any]) -> None:
            page.subheading(title)
            page.charts(*(self._chart(n, target, [n], groups.get_group(n)) for n in names))

        is_few = len(sizes) <= 2 * _SERIES_DRAWN
        largest = list(sizes.index if is_few else sizes.index[:_SERIES_DRAWN])
        draw("Each series" if is_few else "The largest series", largest)
        if not is_few:
            ratios = {
                n: s["rmse"] / s[simple] for n, s in tested.items() if s[simple] and n in sizes
            }
            worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:_SERIES_DRAWN]
            draw(f"The worst series in the back-test, against {label(simple)}", worst)

        flags = _flags_by_series(rows)
        cells = pd.DataFrame(
            {"series": name, "mean forecast": number(size)}
            | (against(tested[name], tested[name][simple]) if name in tested else {})
            | ({"flags": flags.get(str(name), "")} if flags else {})
            for name, size in sizes.head(_MOST_SERIES_LISTED).items()
        ).fillna("-")
        page.subheading("Forecast and back-test by series, largest first")
        page.table(cells.head(_SERIES_SHOWN))
        if len(cells) > _SERIES_SHOWN:
            with page.folded(f"The next {len(cells) - _SERIES_SHOWN:,} of {len(sizes):,} series"):
                page.table(cells[_SERIES_SHOWN:])

    def _add_total(
        self, page: Page, target: str, rows: pd.DataFrame, backtest: pd.DataFrame
    ) -> None:
        """Of the series that reach the latest time. Intervals do not add up, so it has none."""
        ends = rows.groupby("series", observed=True)["time"].max()
        names = ends.index[ends == ends.max()]
        total = _total(rows[rows["series"].isin(names)], ["time", "step"], len(names))
        subject = f"the total of {len(names):,} series"
        if total.empty:
            return
        page.text(_in_words(subject, total), "lead")
        page.charts(self._chart(subject.capitalize(), target, names, total, wide=True))
        tested = _total(backtest[backtest["series"].isin(names)], ["origin", "step"], len(names))
        if len(tested):
            miss = (tested["forecast"] - tested["actual"]).abs().mean()
            page.text(
                f"In the back-test the total was off by {number(miss, 3)} on average.", "quiet"
            )

    def _chart(
        self,
        title: str,
        target: str,
        series: Collection[Any],
        rows: pd.DataFrame,
        wide: bool = False,
    ) -> Chart:
        """The forecast in `rows`, after the last readings of `series` added up."""
        is_ahead, lines = rows["step"].any(), []
        if target in self.table.columns:
            count = self.history if is_ahead else len(rows)
            readings = self.table.frame[target].iloc[_last_rows(self.table, series, count)]
            readings = readings.groupby(level=0).sum(min_count=len(series))
            lines.append(Line("actual", readings.index, readings, "ink"))
            # The fan opens from the last reading, or the interval of one step would have no width.
            last = readings[readings.index < rows["time"].iloc[0]].dropna().tail(1)
            start = dict.fromkeys(rows.filter(regex="^(forecast|lower_|upper_)"), last.to_numpy())
            rows = (
                pd.concat([pd.DataFrame({"time": last.index} | start), rows]) if len(last) else rows
            )
        name = "forecast" if is_ahead else "estimate"
        lines.append(Line(name, rows["time"], rows["forecast"], "blue", bands=interval_bands(rows)))
        return line_chart(title, lines, wide=wide)


def interval_bands(rows: pd.DataFrame) -> dict[str, tuple[Any, Any]]:
    return {
        f"{level}% interval": (rows[f"lower_{level}"], rows[f"upper_{level}"])
        for level in interval_levels(rows)
    }


def _last_rows(table: Table, series: Collection[Any], count: int) -> np.ndarray:
    spans = (table.spans[name] for name in series)
    return np.concatenate([np.arange(max(s.start, s.stop - count), s.stop) for s in spans])


def _total(rows: pd.DataFrame, keys: list[str], series: int) -> pd.DataFrame:
    sums = rows.groupby(keys)[[name for name in ("forecast", "actual") if name in rows]]
    return sums.sum(min_count=series).dropna().reset_index()


def _in_words(subject: str, rows: pd.DataFrame) -> str:
    times, values = written(pd.Index(rows["time"])), rows["forecast"].to_numpy()
    narrowest = list(interval_bands(rows).items())[:1]
    amount = _rounding(rows)

    def at(place: int) -> str:
        interval = "".join(
            f" ({name} {amount(low.iloc[place])} to {amount(high.iloc[place])})"
            for name, (low, high) in narrowest
        )
        return f"{amount(values[place])}{interval} for {times[place]}"

    if not rows["step"].any():
        return f"The latest estimate of {subject} is {at(-1)}."
    if len(rows) == 1:
        return f"The forecast of {subject} is {at(0)}."
    return (
        f"Up to {times[-1]}, the forecast of {subject} averages {amount(values.mean())}. Its "
        f"highest is {at(int(values.argmax()))}, and its lowest {at(int(values.argmin()))}."
    )


def _rounding(rows: pd.DataFrame) -> Callable[[float], str]:
    """Two digits of the narrowest interval's width; more would claim a precision not there."""
    width = min(((high - low).median() for low, high in interval_bands(rows).values()), default=0)
    if not 1e-5 < width < 1e9:
        return number
    return f"{{:z,.{max(0, 1 - math.floor(math.log10(width)))}f}}".format


def written(times: pd.Index) -> list[str]:
    if not isinstance(times, pd.DatetimeIndex):
        return [f"row {time}" for time in times]
    return [re.sub(r"(:\d\d):00$", r"\1", time) for time in times.tz_localize(None).astype(str)]


def _values(rows: pd.DataFrame) -> pd.DataFrame:
    amount = _rounding(rows)
    cells = {"time": written(pd.Index(rows["time"])), "forecast": [*map(amount, rows["forecast"])]}
    for name, band in interval_bands(rows).items():
        cells[name] = [f"{amount(low)} to {amount(high)}" for low, high in zip(*band, strict=True)]
    if (rows["flags"] != "").any():
        cells["flags"] = list(rows["flags"])
    return pd.DataFrame(cells)


def _flags_by_series(rows: pd.DataFrame) -> dict[str, str]:
    flagged = rows[rows["flags"] != ""]
    return dict(zip(flagged["series"], flagged["flags"], strict=True))
