"""The times of day and week at which a series never has a reading, as when a shop is shut."""

import numpy as np
import pandas as pd

from cwt_ext.tables import Table, local_time

_SLOT = 900  # seconds
_DAY, _WEEK = 96, 672  # slots
_BY_CHANCE = 1e-4
_FEWEST_MISSES = 3
_MOSTLY_OPEN = 0.995  # an hour a week is found


def find_closed(table: Table, present: np.ndarray, rows: np.ndarray) -> dict[str, list[list[int]]]:
    """For each series that has some, its closed stretches in quarter hours since Monday 00:00."""
    step = table.grid.step_seconds
    if step is None or step >= _WEEK * _SLOT / 2 or present[rows].mean() > _MOSTLY_OPEN:
        return {}
    slots, days = _slots(table.frame.index)
    found = {}
    for name, span in table.spans.items():
        read = np.flatnonzero(present[span] & rows[span]) + span.start
        own = slice(read[0], read[-1] + 1) if len(read) else slice(0)
        closed = np.zeros(_WEEK, bool)
        for period in (_DAY, _WEEK):
            never = _never_read(slots[own] % period, days[own], present[own])
            closed |= np.resize(never[:period], _WEEK)
        if closed.any():
            edges = np.flatnonzero(np.diff(closed, prepend=False, append=False))
            found[str(name)] = edges.reshape(-1, 2).tolist()
    return found


def is_open(table: Table, closed: dict[str, list[list[int]]]) -> np.ndarray:
    """For each row, whether its time is one that has readings."""
    result = np.ones(len(table.frame), bool)
    if closed:
        slots, _ = _slots(table.frame.index)
        for name, span in table.spans.items():
            edges = np.ravel(closed.get(str(name), []))
            result[span] = np.searchsorted(edges, slots[span], side="right") % 2 == 0
    return result


def _slots(times: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """The quarter hour of the week and the number of the day, by the clock on the wall."""
    seconds = np.asarray(local_time(times)).astype("datetime64[s]").astype(np.int64)
    slots = seconds // _SLOT + 3 * _DAY  # 1970 began on a Thursday
    return slots % _WEEK, slots // _DAY


def _never_read(slots: np.ndarray, days: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The slots that were missed on so many days that chance does not explain it."""
    _, first, visit = np.unique(days * _WEEK + slots, return_index=True, return_inverse=True)
    visits = np.bincount(slots[first], minlength=_WEEK)
    reads = np.bincount(slots[first], np.bincount(visit, present) > 0, minlength=_WEEK)
    # The first reading of a slot is why it counts as open, so only the later ones are evidence.
    missed = (visits - reads)[reads > 0].sum() / max(1, (visits - 1)[reads > 0].sum())
    return (reads == 0) & (visits >= _FEWEST_MISSES) & (missed**visits < _BY_CHANCE)
