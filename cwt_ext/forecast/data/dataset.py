"""A table encoded by a schema: filled from the past, scaled, and ready to cut into windows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.cycles import calendar_inputs
from cwt_ext.forecast.data.schema import Column, Schema, missing_share, require_columns
from cwt_ext.forecast.data.windows import Windows
from cwt_ext.tables import Table, local_time

# In standard deviations. One wild input must not throw a forecast off by as much; a target is
# only kept from overflowing, since a forecast has to follow it anywhere.
_INPUT_LIMIT = 50.0
_TARGET_LIMIT = 1e12
_RESTING_ROWS = 3


class Dataset:
    """Every value of a row depends on that row and earlier ones alone."""

    def __init__(self, table: Table, schema: Schema, device: torch.device) -> None:
        require_columns(table, [column.name for column in schema.inputs], "an input of the model")
        for column in schema.past + schema.known:
            if pd.isna(table.columns[column.name]).all():
                raise InputError(
                    f"the table has no reading of the input {column.name!r}; give it rows back "
                    "to the last one, or fit a model with --drop"
                )
        self.table, self.schema, self.times = table, schema, table.frame.index
        spans = list(table.spans.values())
        self.series = np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans])
        self.start = np.array([span.start for span in spans])[self.series]
        self.stop = np.array([span.stop for span in spans])[self.series]
        self._rows = np.arange(len(self.times))
        trained = {name: number for number, name in enumerate(schema.series)}
        scalers = [trained[n] if n in trained else self._nearest_series(n) for n in table.spans]
        self._scaler = np.array(scalers)[self.series]

        # In the table's own units: (rows, targets).
        self.actual = np.stack([self._values(column) for column in schema.targets], axis=1)
        self.latest = np.stack([self._filled(values) for values in self.actual.T], axis=1)
        self._centre = np.array([column.centre for column in schema.targets]).T
        self._scale = np.array([column.scale for column in schema.targets]).T

        earliest = self._find_gaps()
        inputs = np.empty((len(self.times), schema.layout.channels), np.float32)
        for channel, values in zip(inputs.T, self._channels(), strict=True):
            channel[:] = values
        arrays = (inputs, self._scaled(self.actual), np.nan_to_num(self._scaled(self.latest)))
        extremes = (inputs.max(axis=1), inputs.min(axis=1), *arrays[1].T)
        self.wild = np.any([np.abs(values) >= _INPUT_LIMIT for values in extremes], axis=0)
        self.windows = Windows(
            schema.layout,
            *(torch.from_numpy(a).to(device) for a in (*arrays, self.start, earliest)),
        )

    def origins(self, rows: np.ndarray) -> np.ndarray:
        """Every origin with a window behind it, whose horizon lies in `rows` and has a reading."""
        leads = self.schema.layout.leads
        origins = self._rows[
            (self._rows - self.start >= self.schema.window - 1)
            & (self._rows + leads[-1] < self.stop)
        ]
        first, last = origins + leads[0], origins + leads[-1]
        has_reading = ~np.isnan(self.actual).all(axis=1)
        inside = _count(rows, first, last) == len(leads)
        return origins[inside & (_count(has_reading, first, last) > 0)]

    def fit_to_learn_from(self, origins: np.ndarray) -> np.ndarray:
        """Not those in a long gap, nor the few with a wild reading, which would decide a fit."""
        origins = origins[~self.stale[origins]]
        first, last = origins - self.schema.window + 1, origins + self.schema.horizon
        tame = origins[_count(self.wild, first, last) == 0]
        return tame if 2 * len(tame) >= len(origins) else origins

    def estimable(self) -> np.ndarray:
        """Every row with a window behind it that is not inside a long gap."""
        return self._rows[(self._rows - self.start >= self.schema.window - 1) & ~self.stale]

    def at_time_of_day(self, origins: np.ndarray, time: str | None) -> np.ndarray:
        if time is None:
            return origins
        local = local_time(self.times[origins])
        if local is None:
            raise InputError("origin_time needs a table with times")
        return origins[local.indexer_at_time(time)]

    def tensor(self, origins: np.ndarray) -> Tensor:
        return torch.from_numpy(origins).to(self.windows.device)

    def scale(self, origins: np.ndarray) -> np.ndarray:
        """The size of one scaled unit: (origins, 1, targets)."""
        return self._scale[self._scaler[origins], None]

    def training_mean(self, origins: np.ndarray) -> np.ndarray:
        """(origins, 1, targets)"""
        return self._centre[self._scaler[origins], None]

    def floor(self, origins: np.ndarray) -> np.ndarray:
        """0 for a target that stops there, unless it was last seen below: (origins, 1, targets)."""
        stops = np.array([column.stops_at_zero for column in self.schema.targets])
        if self.schema.horizon:  # a first shutdown shows it too
            recent = origins - np.arange(min(_RESTING_ROWS, self.schema.window))[:, None]
            rests = (self.latest[recent, None] == 0).all(axis=0)
            stops = stops | rests & [column.is_never_negative for column in self.schema.targets]
        below = (self.latest[origins, None] < 0) & bool(self.schema.horizon)
        return np.where(stops & ~below, 0, -np.inf)

    def unscaled(self, forecast: Tensor, origins: np.ndarray) -> np.ndarray:
        """From a model's output to the table's units: (origins, steps, targets)."""
        scaled = forecast.cpu().double().numpy()
        values = self._centre[self._scaler[origins], None] + self.scale(origins) * scaled
        # Measured from the last reading, single precision does not blur a forecast of no change.
        last = self.windows.latest[self.tensor(origins), None].cpu().double().numpy()
        exact = self.latest[origins, None] + self.scale(origins) * (scaled - last)
        return np.where(np.isnan(exact), values, exact) if self.schema.horizon else values

    def _values(self, column: Column) -> np.ndarray:
        """Numbers, or for text the category's position (-1 if it is new); NaN where missing."""
        if column.name not in self.table.columns:  # a soft sensor's target
            return np.full(len(self.times), np.nan)
        cells = self.table.columns[column.name]
        if column.categories:
            codes, names = pd.factorize(cells)
            positions = pd.Index(column.categories).get_indexer(pd.Index(map(_as_text, names)))
            return np.append(positions.astype(float), np.nan)[codes]
        if cells.dtype.kind != "f" and pd.notna(cells).any():
            raise InputError(
                f"{column.name!r} held numbers when the model was fitted, but here it is text; "
                "if some values mean missing, name them with --na"
            )
        return cells if cells.dtype.kind == "f" else cells.astype(float)

    def _last_row_with(self, present: np.ndarray) -> np.ndarray:
        """It lies before the series' start where the series has had none yet."""
        return np.maximum.accumulate(np.where(present, self._rows, -1))

    def _filled(self, values: np.ndarray) -> np.ndarray:
        source = self._last_row_with(~np.isnan(values))
        return np.where(source >= self.start, values[source], np.nan)

    def _scaled(self, targets: np.ndarray) -> np.ndarray:
        scaled = (targets - self._centre[self._scaler]) / self._scale[self._scaler]
        return scaled.clip(-_TARGET_LIMIT, _TARGET_LIMIT).astype(np.float32)

    def _channels(self) -> Iterator[np.ndarray]:
        schema = self.schema
        if schema.horizon:
            yield from np.nan_to_num(self._scaled(self.latest)).T
        others = schema.past + schema.known
        for column in others:
            values = self._filled(self._values(column))
            if column.categories:
                yield from (values == code for code in range(column.width))
            else:
                centre, scale = np.array([column.centre, column.scale])[:, self._scaler]
                yield np.nan_to_num((values - centre) / scale).clip(-_INPUT_LIMIT, _INPUT_LIMIT)
        yield from calendar_inputs(schema.cycles, self.times)
        if schema.marks_series:
            yield from (self._scaler == number for number in range(len(schema.series)))
        for role in schema.flagged:
            columns = schema.targets if role == "targets" else others
            yield missing_share(self.table, [column.name for column in columns])

    def _find_gaps(self) -> np.ndarray:
        """Note the rows too far from a reading, and return where each row's stretch begins."""
        schema = self.schema
        if schema.horizon:
            present = ~np.isnan(self.actual).all(axis=1)
        else:
            present = missing_share(self.table, [c.name for c in schema.inputs]) < 1
        last = self._last_row_with(present)
        self.stale = (last < self.start) | (self._rows - last > schema.max_gap)
        resumes = np.roll(self.stale, 1) & ~self.stale
        return self._last_row_with(resumes | (self._rows == self.start))

    def _nearest_series(self, name: str | None) -> int:
        """A series that was not in the training rows is scaled like the one it starts nearest."""
        first = self.table.frame.iloc[self.table.spans[name]].head(self.schema.window)
        distance = np.zeros(len(self.schema.series))
        for column in self.schema.inputs:
            if column.centre and first[column.name].dtype.kind == "f":
                away = np.abs(first[column.name].mean() - np.array(column.centre)) / column.scale
                distance += np.nan_to_num(away)
        return int(distance.argmin())


def _count(marked: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """How many rows are marked from each `first` to its `last`, both included."""
    running = np.concatenate([[0], np.cumsum(marked)])
    return running[last + 1] - running[first]


def _as_text(value: object) -> str:
    """A text column can arrive as numbers, when the only values in a short file are digits."""
    return f"{value:g}" if isinstance(value, float) else str(value)
