"""Numbers that are not readings: missing markers such as -999, and values out of range."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import spell
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec, as_numbers
from cwt_ext.tables.steps import ticks_of

_NINES = [999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999, 99999999]
_LOW = [99, 99.9, 99.99, 200, 273.15, 777, 888, 998, 999.25, 6999, 7777, 7999, 8888, 9998, *_NINES]
_WORDS = [-32768, -32767, 32767, 65535, -3276.8, 3276.7, 6553.5, -(2**31), 2**31 - 1, 2**32 - 1]
_USUAL = np.array([*_NINES, *_WORDS, *np.negative(_LOW), 1e20])
_SUSPECTS = np.unique([_USUAL, _USUAL.astype(np.float32)])
_ROUND = (-200, -99, 999)  # also plausible as set points
_OVERFLOW = 1e30
_LEAST_HISTORY = 100
_RETURNS = 3


def blank_declared(name: str, column: np.ndarray, draft: Draft, spec: Spec) -> np.ndarray:
    """A copy with NaN for what the options rule out, or the column itself if it has none."""
    tests = {"of size 1e30 or more": np.abs(column) >= _OVERFLOW}
    if declared := as_numbers(spec.na):
        tests["given as `na`"] = np.isin(column, declared)
    # The user may have changed a frame's units since its ranges were applied.
    applied = draft.carried.valid if draft.carried and "valid" not in draft.given else {}
    if name in spec.valid and spec.valid[name] != applied.get(name):
        low, high = np.array(spec.valid[name], float)
        tests["outside its `valid` range"] = (column < low) | (column > high)
    for what, where in tests.items():
        if where.any():
            draft.note(f"Missing: {counted(where.sum(), 'value')} in {name!r} {what}.")
            column = np.where(where, np.nan, column)
    return column


def infer(draft: Draft, spec: Spec) -> Spec:
    """Judge the usual markers in each column. A verdict, once given, stands in later readings."""
    numbers = {name: c for name, c in draft.columns.items() if isinstance(c, np.ndarray)}
    keep, ticks = as_numbers(spec.keep), ticks_of(draft.times)
    verdicts = {name: dict(known) for name, known in spec.markers.items()}
    first_rows = {}
    for name, column in numbers.items():
        within = (np.fmin.reduce(column) <= _SUSPECTS) & (np.fmax.reduce(column) >= _SUSPECTS)
        for value in (value for value in _SUSPECTS[within].tolist() if value in column):
            if value not in keep and str(value) not in verdicts.setdefault(name, {}):
                order = np.argsort(ticks[draft.rows_of(name)], kind="stable")
                verdicts[name][str(value)] = _judge(value, in_order := column[order])
                first_rows[name, value] = order[np.argmax(in_order == value)]
    certain = {name: _markers(known, keep) for name, known in verdicts.items()}
    for (name, value), row in first_rows.items():
        # Elsewhere is not enough for a value that began as a reading: later rows would decide.
        elsewhere = [other for other in certain if value in certain[other]]
        beside = () if draft.own_rows else numbers.keys() & elsewhere
        verdict = verdicts[name].pop(str(value))
        if any(numbers[n][row] == value for n in beside) or (verdict == "doubtful" and elsewhere):
            verdict = "marker"
        if verdict in ("marker", "reading"):
            verdicts[name][str(value)] = verdict
        elif spec.uses(name):
            raise _question(name, value, numbers[name])
    for name in () if spec.grid else filter(spec.uses, numbers):
        column, markers = numbers[name], _markers(verdicts.get(name, {}), keep)
        column = np.where(np.isin(column, markers), np.nan, column) if markers else column
        _question_extremes(name, column, ticks[draft.rows_of(name)], keep)
    return replace(spec, markers=verdicts)


def apply(draft: Draft, spec: Spec) -> None:
    places: dict[float, dict[str, int]] = {}
    for name, column in draft.columns.items():
        for marker in _markers(spec.markers.get(name, {}), as_numbers(spec.keep)):
            if isinstance(column, np.ndarray) and (hits := column == marker).any():
                draft.columns[name] = column = np.where(hits, np.nan, column)
                places.setdefault(marker, {})[name] = hits.sum()
    for marker, counts in places.items():
        where = f"{counted(sum(counts.values()), 'cell')} in {quoted(counts)}"
        draft.note(f"{marker:.10g} means missing: {where}. If not, pass `keep={marker:.10g}`.")


def _markers(verdicts: Mapping[str, str], keep: list[float]) -> list[float]:
    return [float(key) for key in verdicts if verdicts[key] == "marker" and float(key) not in keep]


def _question_extremes(name: str, column: np.ndarray, times: np.ndarray, keep: list[float]) -> None:
    """A logger's own marker: one exact value, far from all readings, that comes and goes."""
    for value in (np.fmin.reduce(column), np.fmax.reduce(column)):
        hits = column == value
        if hits.sum() < _RETURNS or value in (0, *keep):
            continue
        rest = column[~hits & ~np.isnan(column)]
        if len(rest) and np.abs(rest - value).min() > max(5 * np.ptp(rest), abs(value) / 2):
            in_order = hits[np.argsort(times, kind="stable")]
            if (in_order[:-1] & ~in_order[1:]).sum() >= _RETURNS and len(np.unique(rest)) > 20:
                raise _question(name, value, column)


def _question(name: str, value: float, column: np.ndarray) -> InputError:
    shown = spell(float(value))  # every digit, or the option would not match it
    doubt = f"In column {name!r}, {shown} could be a reading or mean missing"
    cells = counted((column == value).sum(), "cell")
    return InputError(f"{doubt} ({cells}). Pass `na={shown}` or, if it is real, `keep={shown}`.")


def _judge(value: float, column: np.ndarray) -> str:
    """Judge by the readings before it first appears. Later ones can only raise a doubt."""
    column = column[~np.isnan(column)]
    ordinary = _SUSPECTS.take(_SUSPECTS.searchsorted(column), mode="clip") != column
    if not ordinary.any():
        return "marker" if value < 0 else "reading"
    first = int(np.argmax(column == value))
    history = column[ordinary][: max(_LEAST_HISTORY, int(ordinary[:first].sum()))]
    distance = np.abs(history - value).min()
    beyond = value > history.max() or value < min(history.min(), 0)
    if beyond and distance > abs(value) / 2:
        switches = value in _ROUND and len(history) > 10 and np.ptp(history) == 0
        # Later readings may fill the range around it, and take it no oftener than its neighbours.
        near = np.unique(column[ordinary & (np.abs(column / value - 1) < 0.1)], return_counts=True)
        blends_in = np.count_nonzero(column == value) <= 2 * near[1].max(initial=0)
        return "doubtful" if switches or blends_in else "marker"
    apart = max(np.ptp(history) * (0.1 if beyond else 3), abs(value) / 20)
    if distance > apart and len(history) > 10:
        return "doubtful"
    return "piled up" if _piles_up(value, column) else "reading"


def _piles_up(value: float, column: np.ndarray) -> bool:
    """Whether a value is far commoner than its neighbours, and not as a limit or a level is."""
    levels, counts = np.unique(column, return_counts=True)
    position = int(levels.searchsorted(value))
    neighbours = np.delete(counts, position)[max(position - 10, 0) : position + 10]
    if counts[position] < max(5, 4 * neighbours.max()):
        return False
    if 0 < position < len(levels) - 1:
        # Rounded readings of a slow signal can rest on any level, but they walk there.
        nearest = np.abs(levels[[position - 1, position + 1]] - value).max()
        arrivals = np.abs(np.diff(column))[(column[1:] == value) & (column[:-1] != value)]
        return not len(arrivals) or bool(np.median(arrivals) > 3 * nearest)
    return bool(np.abs(np.delete(levels, position) - value).min() > np.ptp(levels) / 20)
