"""What a table holds: the facts that `cwt inspect` and the report show."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from cwt_ext.tables.table import Table

ColumnKind = Literal["number", "boolean", "text", "constant", "counter", "empty"]

_CORRELATED_ROWS = 50_000  # the newest rows are enough to show a cycle
_MOST_LAGS = 2100


def column_kind(column: pd.Series) -> ColumnKind:
    """Classify a column of a table. A counter moves by one from nearly every row to the next."""
    observed = column.dropna()
    if observed.empty:
        return "empty"
    if isinstance(observed.dtype, pd.CategoricalDtype):
        return "constant" if observed.nunique() == 1 else "text"
    values = observed.to_numpy()
    if values.min() == values.max():
        return "constant"
    if ((values == 0) | (values == 1)).all():
        return "boolean"
    changes = np.diff(values)
    by_one = max((changes == 1).mean(), (changes == -1).mean())
    # An hour of the day also moves by one, but comes round again.
    return (
        "counter"
        if by_one > 0.9 and np.ptp(values) > max(3, min(366, len(values) / 2))
        else "number"
    )


def autocorrelation(table: Table, column: str, lags: int) -> np.ndarray:
    """The correlation at lags 0 to `lags`, over pairs that are observed and in one series."""
    values = table.frame[column].to_numpy()
    products, pairs = np.zeros(lags + 1), np.zeros(lags + 1)
    for span in list(table.spans.values())[:100]:
        part = values[span][-_CORRELATED_ROWS:]
        observed = ~np.isnan(part)
        if observed.any():
            products += _lagged_sums(np.where(observed, part - part[observed].mean(), 0), lags)
            pairs += _lagged_sums(observed, lags).round()
    if products[0] <= 0:
        return np.full(lags + 1, np.nan)
    covariance = np.divide(products, pairs, out=np.full(lags + 1, np.nan), where=pairs > 1)
    return np.clip(covariance / covariance[0], -1, 1)


def _lagged_sums(values: np.ndarray, lags: int) -> np.ndarray:
    size = 1 << (len(values) + lags).bit_length()
    return np.fft.irfft(np.abs(np.fft.rfft(values, size)) ** 2, size)[: lags + 1]


def useful_lags(table: Table) -> int:
    """Enough lags to show a weekly cycle, where the table is long enough."""
    step = table.grid.step_seconds
    week = 0 if step is None else round(8 * 86400 / step)
    longest = max(span.stop - span.start for span in table.spans.values())
    return max(1, min(max(week, 200), _MOST_LAGS, longest // 3))


def strongest_cycle(correlation: np.ndarray) -> int | None:
    """The first lag at which the correlation has clearly come back up about as far as it will."""
    correlation = np.nan_to_num(correlation)
    rebound = correlation - np.minimum.accumulate(correlation)
    inner = np.arange(1, len(correlation) - 1)
    peak = (correlation[inner] > correlation[inner - 1]) & (
        correlation[inner] >= correlation[inner + 1]
    )
    lags = inner[peak & (rebound[inner] > 0.1) & (correlation[inner] > 0.25)]
    if not len(lags):
        return None
    return int(lags[np.argmax(correlation[lags] >= 0.9 * correlation[lags].max())])


def summarise(table: Table, correlations: bool = True) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    frame, dated = table.frame, table.grid.unit != "row"
    step = table.grid.step_seconds
    columns = {name: _describe(frame[name]) for name in frame.columns if name not in table.keys}
    if correlations:
        for name, facts in columns.items():
            facts |= _correlations(table, name, facts["kind"])
    return {
        "rows": len(frame),
        "start": frame.index.min().isoformat() if dated else None,
        "end": frame.index.max().isoformat() if dated else None,
        "step_seconds": int(step) if step and step.is_integer() else step,
        "step": str(table.grid),
        "series": table.series and {"column": table.series, "count": len(table.spans)},
        "gaps": _gaps(table),
        "columns": columns,
        "notes": list(table.notes),
    }


def _gaps(table: Table) -> dict[str, int]:
    """Runs of rows in which nothing was observed."""
    empty = np.ones(len(table.frame), bool)
    for name, column in table.frame.items():
        if name not in table.keys:
            empty &= column.isna().to_numpy()
    edges = np.flatnonzero(np.diff(empty, prepend=False, append=False))
    lengths = edges[1::2] - edges[::2]
    return {"count": len(lengths), "rows": int(empty.sum()), "longest": int(lengths.max(initial=0))}


def _describe(column: pd.Series) -> dict[str, Any]:
    kind = column_kind(column)
    facts: dict[str, Any] = {"kind": kind, "observed": int(column.count())}
    numeric = kind != "empty" and column.dtype.kind == "f"
    for statistic in ("mean", "min", "max"):
        facts[statistic] = float(column.agg(statistic)) if numeric else None
    return facts


def _correlations(table: Table, name: str, kind: ColumnKind) -> dict[str, Any]:
    if kind not in ("number", "boolean"):
        return {"autocorrelation": {}, "cycle": None}
    correlation = autocorrelation(table, name, useful_lags(table))
    cycle = strongest_cycle(correlation)
    some = {
        str(lag): round(float(correlation[lag]), 4)
        for lag in sorted({1, 2, 4, 8, 24, 48, cycle or 1})
        if lag < len(correlation) and not np.isnan(correlation[lag])
    }
    return {"autocorrelation": some, "cycle": cycle}
