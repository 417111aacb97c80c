"""Running counts and extremes over the rows of a table. None looks ahead."""

import numpy as np


def last_marked(marked: np.ndarray) -> np.ndarray:
    """For each row, the latest marked row up to it, or -1."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))


def count_marked(marked: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """How many rows are marked from each `first` to its `last`, both included."""
    running = np.concatenate([[0], np.cumsum(marked)])
    return running[last + 1] - running[first]


def covered(first: np.ndarray, last: np.ndarray, rows: int) -> np.ndarray:
    """For each row, whether it lies between some `first` and its `last`."""
    opened, closed = (np.bincount(ends, minlength=rows + 1) for ends in (first, last + 1))
    return np.cumsum(opened - closed)[:-1] > 0


def rolling_max(values: np.ndarray, rows: int, start: np.ndarray) -> np.ndarray:
    """Over the last `rows` rows of the same series, by doubling. NaN is passed over."""
    index, covered = np.arange(len(values)), 1
    while covered < rows:
        stride = min(covered, rows - covered)
        values = np.fmax(values, values[np.maximum(index - stride, start)])
        covered += stride
    return values


def rolling_span(values: np.ndarray, rows: int, start: np.ndarray) -> np.ndarray:
    return rolling_max(values, rows, start) + rolling_max(-values, rows, start)
