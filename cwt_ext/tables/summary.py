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
    is_counter = by_one > 0.9 and np.ptp(values) > max(3, min(366, len(values) / 2))
    return "counter" if is_counter else "number"


def autocorrelation(table: Table, column: str, lags: int) -> np.ndarray:
    """The correlation at lags 0 to `lags`, over pairs that are observed and in one series."""
    products, pairs = np.zeros(lags + 1), np.zeros(lags + 1)
    for span in list(table.spans.values())[:100]:
        part = table.columns[column][span][-_CORRELATED_ROWS:]
        observed = ~np.isnan(part)
        if observed.any():
            products += _lagged_sums(np.where(observed, part - part[observed].mean(), 0), lags)
            pairs += _lagged_sums(observed, lags).round()
    known = (pairs > 1) & (products[0] > 0)
    covariance = np.divide(products, pairs, out=np.full(lags + 1, np.nan), where=known)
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


def find_cycle(values: np.ndarray, longest: int) -> int | None:
    """The lag at which a series is most like itself again, if it regains much of what it lost."""
    values = values[-_CORRELATED_ROWS:]
    if len(rows := np.flatnonzero(~np.isnan(values))) < 9:
        return None
    detrended = np.zeros(len(values))
    detrended[rows] = values[rows] - np.polynomial.Polynomial.fit(rows, values[rows], 1)(rows)
    sums = _lagged_sums(detrended, min(len(values) // 3, longest))
    dip = np.minimum.accumulate(sums)
    clear = (sums - dip > 0.4 * (sums[0] - dip.clip(0))) & (sums > 0.3 * sums[0])
    clear &= sums[0] > 1e-6 * len(rows) * np.var(values[rows])  # not the rounding of a ramp
    if not (first := int(np.argmax(clear & (sums >= 0.95 * (sums * clear).max())))):
        return None
    near = np.arange(first, min(first * 3 // 2 + 1, len(sums)))
    # A wandering level tilts the correlation, which would make the peak come early.
    return int(near[np.argmax(sums[near] + near * max(sums[1] - sums[near].max(), 0) / first)])


def cycle_of(table: Table, column: str) -> int | None:
    longest = max(table.spans.values(), key=lambda span: span.stop - span.start)
    return find_cycle(table.columns[column][longest], useful_lags(table))


def summarise(table: Table, correlations: bool = True) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    frame, dated, step = table.frame, table.grid.unit != "row", table.grid.step_seconds
    columns = {n: _describe(table, n, correlations) for n in table.columns if n not in table.keys}
    empty = frame[list(columns)].isna().all(axis=1).to_numpy()
    gaps = np.diff(np.flatnonzero(np.diff(empty, prepend=False, append=False)))[::2].tolist()
    return {
        "rows": len(frame),
        "start": frame.index.min().isoformat() if dated else None,
        "end": frame.index.max().isoformat() if dated else None,
        "step_seconds": int(step) if step and step.is_integer() else step,
        "step": str(table.grid),
        "series": table.series and {"column": table.series, "count": len(table.spans)},
        "gaps": {"count": len(gaps), "rows": sum(gaps), "longest": max(gaps, default=0)},
        "columns": columns,
        "notes": list(table.notes),
    }


def _describe(table: Table, name: str, correlations: bool) -> dict[str, Any]:
    kind = column_kind(column := table.frame[name])
    numeric = kind != "empty" and column.dtype.kind == "f"
    facts: dict[str, Any] = {"kind": kind, "observed": int(column.count())}
    facts |= {how: float(column.agg(how)) if numeric else None for how in ("mean", "min", "max")}
    if not correlations or kind not in ("number", "boolean"):
        return facts | {"autocorrelation": {}, "cycle": None}
    found, cycle = autocorrelation(table, name, useful_lags(table)), cycle_of(table, name)
    lags = (lag for lag in sorted({1, 2, 4, 8, 24, 48, cycle or 1}) if lag < len(found))
    some = {str(lag): round(float(found[lag]), 4) for lag in lags if not np.isnan(found[lag])}
    return facts | {"autocorrelation": some, "cycle": cycle}
