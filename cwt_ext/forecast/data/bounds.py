"""The values that a target cannot take."""

import numpy as np

from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.rows import count_marked


def bounded(values: np.ndarray, data: Dataset, origins: np.ndarray) -> np.ndarray:
    """Clip `values`, (..., origins, steps, targets), in place.

    A declared range always holds. What the training rows suggest, that a target is never negative
    or never falls, holds unless the window shows otherwise.
    """
    schema = data.schema
    first = np.maximum(origins - schema.window + 1, data.start[origins])

    def never(marked: np.ndarray) -> np.ndarray:
        seen = count_marked(marked, first, origins) * bool(schema.horizon)
        return (seen == 0)[:, None]

    for number, column in enumerate(schema.targets):
        own, latest = values[..., number], data.latest[:, number]
        low, high = data.valid_range(column.name)
        if schema.horizon and column.profile and column.profile.never_falls:
            risen = np.fmax(np.maximum.accumulate(own, axis=-1), latest[origins, None])
            np.copyto(own, risen, where=never(np.diff(latest, prepend=np.nan) < 0))
        if column.is_never_negative and low is None:
            np.maximum(own, 0, out=own, where=never(latest < 0))
        if low is not None or high is not None:
            np.clip(own, low, high, out=own)
    return values
