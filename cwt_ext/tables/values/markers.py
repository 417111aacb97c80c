"""Numbers that are not readings: missing markers such as -999, and values out of range."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from cwt_ext.errors import InputError, counted, quoted
from cwt_ext.tables.cells import spell
from cwt_ext.tables.draft import Draft
from cwt_ext.tables.spec import Spec, as_numbers
from cwt_ext.tables.steps import ticks_of

_NINES = [999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999, 99999999]
_USUAL = np.array(
    [
        *(-998, -9998, -273.15, 1e20),
        *_NINES,
        *(-nines for nines in _NINES),
        *(-99, -99.9, -99.99, -200, -777, -888, -999.25, -6999, -7777, -7999, -8888),
        *(-32768, -32767, 32767, 65535, -3276.8, 3276.7, 6553.5, -(2**31), 2**31 - 1, 2**32 - 1),
    ]
)
_SUSPECTS = np.unique([_USUAL, _USUAL.astype(np.float32)])
_ROUND = (-200, -99, 999)  # also plausible as set points
_OVERFLOW = 1e30
_LEAST_HISTORY = 100
_RETURNS = 3

Verdict = Literal["marker", "reading", "doubtful", "piled up"]


def blank_declared(draft: Draft, spec: Spec) -> None:
    """Replace what the options rule out with NaN, in copies of the columns that hold any."""
    declared = as_numbers(spec.na)
    # The user may have changed a frame's units since its ranges were applied.
    applied = draft.carried.valid if draft.carried and "valid" not in draft.given else {}
    for name, column in draft.columns.items():
        if not isinstance(column, np.ndarray):
            if name in spec.valid and "valid" in draft.given:
                raise InputError(f"`valid` needs numbers, and column {name!r} holds text.")
            continue
        tests = {f"in {name!r} given as `na`": np.isin(column, declared)} if declared else {}
        if name in spec.valid and spec.valid[name] != applied.get(name):
            low, high = np.nan_to_num(np.array(spec.valid[name], float), nan=[-np.inf, np.inf])
            tests[f"of {name!r} outside {low:g} to {high:g}"] = (column < low) | (column > high)
        tests[f"in {name!r} of size 1e30 or more"] = np.abs(column) >= _OVERFLOW
        for what, where in tests.items():
            if where.any() and (count := np.count_nonzero(where & ~np.isnan(column))):
                draft.note(f"Missing: {counted(count, 'value')} {what}.")
                draft.columns[name] = column = np.where(where, np.nan, column)


def infer(draft: Draft, spec: Spec) -> Spec:
    """Judge the usual markers in each column. A verdict, once given, stands in later readings."""
    numbers = {
        name: cells for name, cells in draft.columns.items() if isinstance(cells, np.ndarray)
    }
    keep, ticks = as_numbers(spec.keep), ticks_of(draft.times)
    verdicts = {name: dict(known) for name, known in spec.markers.items()}
    new: dict[tuple[str, float], tuple[Verdict, int]] = {}
    certain = defaultdict(list)
    for name, column in numbers.items():
        large = column[np.abs(column) >= 99]
        for value in np.unique(large[_is_suspect(large)]).tolist() if len(large) else ():
            if value not in keep and str(value) not in verdicts.setdefault(name, {}):
                order = np.argsort(ticks[draft.rows_of(name)], kind="stable")
                verdict = verdicts[name][str(value)] = _judge(value, in_order := column[order])
                new[name, value] = verdict, order[np.argmax(in_order == value)]
    for name in verdicts:
        for value in _markers(verdicts[name], keep):
            certain[value].append(name)
    for (name, value), (verdict, row) in new.items():
        # Elsewhere is not enough for a value that began as a reading: later rows would decide.
        beside = () if draft.own_rows else numbers.keys() & certain[value]
        together = any(numbers[other][row] == value for other in beside)
        if together or (verdict == "doubtful" and certain[value]):
            verdicts[name][str(value)] = "marker"
        elif verdict not in ("marker", "reading"):
            del verdicts[name][str(value)]
            if spec.uses(name):
                raise _question(name, value, numbers[name])
    for name in filter(spec.uses, numbers) if spec.is_new else ():
        column = numbers[name]
        if markers := _markers(verdicts.get(name, {}), keep):
            column = np.where(np.isin(column, markers), np.nan, column)
        _question_extremes(name, column, ticks[draft.rows_of(name)], keep)
    return replace(spec, markers=verdicts)


def apply(draft: Draft, spec: Spec) -> None:
    places: dict[float, dict[str, int]] = defaultdict(dict)
    for name in (name for name in draft.columns if name in spec.markers):
        for marker in _markers(spec.markers[name], as_numbers(spec.keep)):
            column = draft.columns[name]
            if isinstance(column, np.ndarray) and (hits := column == marker).any():
                draft.columns[name], places[marker][name] = (
                    np.where(hits, np.nan, column),
                    hits.sum(),
                )
    for marker, counts in places.items():
        draft.note(
            f"{marker:.10g} means missing: {counted(sum(counts.values()), 'cell')} in "
            f"{quoted(counts)}. If it is a reading, pass `keep={marker:.10g}`."
        )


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
    return InputError(
        f"In column {name!r}, {shown} could be a reading or mean missing "
        f"({counted((column == value).sum(), 'cell')}). Pass `na={shown}` if it means "
        f"missing, or `keep={shown}` if it is real."
    )


def _is_suspect(column: np.ndarray) -> np.ndarray:
    return _SUSPECTS.take(_SUSPECTS.searchsorted(column), mode="clip") == column


def _judge(value: float, column: np.ndarray) -> Verdict:
    """Judge a value by the readings before it first appears.

    Later readings can only raise a doubt, so they never quietly change an earlier one.
    """
    column = column[~np.isnan(column)]
    ordinary = ~_is_suspect(column)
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
