"""Numbers that are not readings: missing markers such as -999, and values out of range."""

from collections import defaultdict
from typing import Literal

import numpy as np

from cwt_ext.errors import InputError, counted, no_such_column, quoted
from cwt_ext.tables.cells import spell
from cwt_ext.tables.settings import Reading, as_numbers
from cwt_ext.tables.values import Values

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


def blank_non_readings(values: Values, times: np.ndarray, reading: Reading) -> None:
    """Replace markers and readings out of range with NaN, in copies of the columns they are in."""
    numbers = {name: column for name, column in values.items() if isinstance(column, np.ndarray)}
    declared = as_numbers(reading.settled["na"])
    limits = _limits(values, reading)
    for name, column in numbers.items():
        if declared:
            column = _blank(
                column, np.isin(column, declared), f"in {name!r} given as --na", reading
            )
        if name in limits:
            low, high = limits[name]
            outside = (column < low) | (column > high)
            column = _blank(column, outside, f"of {name!r} outside {low:g} to {high:g}", reading)
        huge = np.abs(column) >= _OVERFLOW
        numbers[name] = _blank(column, huge, f"in {name!r} of size 1e30 or more", reading)

    places = defaultdict(list)
    for name, markers in _find_markers(numbers, times, reading).items():
        for marker in markers:
            hits = numbers[name] == marker
            numbers[name] = np.where(hits, np.nan, numbers[name])
            places[marker].append((name, hits.sum()))
    for marker, found in places.items():
        names, counts = zip(*found, strict=True)
        reading.note(
            f"{marker:.10g} means missing: {counted(sum(counts), 'cell')} in {quoted(names)}. "
            f"If it is a reading, pass --keep {marker:.10g}."
        )
    values.update(numbers)
    if not (reading.model or reading.carried):
        for name in filter(reading.is_used, numbers):
            _question_extremes(name, numbers[name], times, reading)


def _question_extremes(name: str, column: np.ndarray, times: np.ndarray, reading: Reading) -> None:
    """A logger's own marker: one exact value, far from all readings, that comes and goes."""
    for value in (np.fmin.reduce(column), np.fmax.reduce(column)):
        hits = column == value
        if hits.sum() < _RETURNS or value in (0, *as_numbers(reading.settled["keep"])):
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
        f"({counted((column == value).sum(), 'cell')}). Pass --na {shown} if it means "
        f"missing, or --keep {shown} if it is real."
    )


def _limits(values: Values, reading: Reading) -> dict[str, tuple[float, float]]:
    for name in reading.given.get("valid", {}):
        if name not in values:
            raise no_such_column(name, "for --valid", values)
        if not isinstance(values[name], np.ndarray):
            raise InputError(f"--valid needs numbers, and column {name!r} holds text.")
    applied = reading.carried.get("valid", {})  # the user may have changed units since
    reading.settled["valid"] = {**reading.earlier("valid", {}), **reading.given.get("valid", {})}
    return {
        name: (-np.inf if low is None else low, np.inf if high is None else high)
        for name, (low, high) in reading.settled["valid"].items()
        if applied.get(name) != [low, high] or name in reading.given.get("valid", {})
    }


def _blank(column: np.ndarray, where: np.ndarray, what: str, reading: Reading) -> np.ndarray:
    if not where.any():
        return column
    reading.note(f"Missing: {counted(where.sum(), 'value')} {what}.")
    return np.where(where, np.nan, column)


def _is_suspect(column: np.ndarray) -> np.ndarray:
    return _SUSPECTS.take(_SUSPECTS.searchsorted(column), mode="clip") == column


def _find_markers(
    numbers: dict[str, np.ndarray], times: np.ndarray, reading: Reading
) -> dict[str, list[float]]:
    """The markers that each column holds. A verdict, once given, stands in later readings."""
    keep = as_numbers(reading.settled["keep"])
    verdicts = {name: dict(known) for name, known in reading.earlier("markers", {}).items()}
    present: dict[str, list[float]] = {}
    for name, column in numbers.items():
        large = column[np.abs(column) >= 99]
        if len(large) and (hits := _is_suspect(large)).any():
            present[name] = [
                value for value in np.unique(large[hits]).tolist() if value not in keep
            ]
    first_rows: dict[tuple[str, float], int] = {}
    for name, suspects in present.items():
        known = verdicts.setdefault(name, {})
        if new := [value for value in suspects if str(value) not in known]:
            order = np.argsort(times, kind="stable")
            in_order = numbers[name][order]
            for value in new:
                known[str(value)] = _judge(value, in_order)
                first_rows[name, value] = order[np.argmax(in_order == value)]

    certain = defaultdict(list)
    for name, known in verdicts.items():
        for key in [key for key in known if known[key] == "marker"]:
            certain[float(key)].append(name)
    for (name, value), row in first_rows.items():
        # Elsewhere is not enough for a value that began as a reading: later rows would decide.
        together = any(numbers[other][row] == value for other in numbers.keys() & certain[value])
        verdict = verdicts[name].pop(str(value))
        if together or (verdict == "doubtful" and certain[value]):
            verdict = "marker"
        if verdict in ("marker", "reading"):
            verdicts[name][str(value)] = verdict
        elif reading.is_used(name):
            raise _question(name, value, numbers[name])
    reading.settled["markers"] = verdicts
    return {
        name: [value for value in suspects if verdicts[name].get(str(value)) == "marker"]
        for name, suspects in present.items()
    }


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
        return "doubtful" if switches else "marker"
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
