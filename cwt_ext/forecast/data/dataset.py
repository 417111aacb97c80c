"""A table encoded by a schema: filled from the past, scaled, and ready to cut into windows."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.check import HOPELESS, Findings, check_labels, check_numbers
from cwt_ext.forecast.data.cycles import calendar_inputs
from cwt_ext.forecast.data.hours import find_closed, is_open
from cwt_ext.forecast.data.profile import Profile
from cwt_ext.forecast.data.rows import count_marked, covered, last_marked
from cwt_ext.forecast.data.schema import Column, Schema, missing_share, require_columns
from cwt_ext.forecast.data.trace import Trace
from cwt_ext.forecast.data.windows import Windows
from cwt_ext.tables import Table, local_time

_LIMIT = 1e12  # in standard deviations; it only keeps single precision from overflowing


class Dataset:
    """Every value of a row depends on that row and earlier ones alone."""

    def __init__(self, table: Table, schema: Schema, device: torch.device) -> None:
        require_columns(table, [column.name for column in schema.inputs], "an input of the model")
        for column in schema.past + schema.known:
            if pd.isna(table.columns[column.name]).all():
                raise InputError(
                    f"the table has no reading of the input {column.name!r}; give it rows back "
                    "to the last one, or fit a model with `drop`"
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
        zero, size = -self._centre / self._scale, self._scale / self._scale.max(axis=0)
        units = (values.astype(np.float32)[self._scaler] for values in (zero, size))
        tensors: list[Any] = [
            torch.from_numpy(values).to(device)
            for values in (*arrays, self.start, earliest, *units)
        ]
        self.windows = Windows(schema.layout, *tensors)

    def origins(self, rows: np.ndarray, time_of_day: str | None = None) -> np.ndarray:
        """Every origin with a window behind it, whose horizon lies in `rows` and has a reading."""
        leads = self.schema.layout.leads
        origins = self._rows[
            (self._rows - self.start >= self.schema.window - 1)
            & (self._rows + leads[-1] < self.stop)
        ]
        first, last = origins + leads[0], origins + leads[-1]
        has_reading = ~np.isnan(self.actual).all(axis=1)
        inside = count_marked(rows, first, last) == len(leads)
        origins = origins[inside & (count_marked(has_reading, first, last) > 0)]
        return self.at_time_of_day(origins, time_of_day)

    def horizons(self, origins: np.ndarray) -> np.ndarray:
        """The rows that are forecast: (origins, steps)."""
        return origins[:, None] + np.array(self.schema.layout.leads)

    def learnable(self, rows: np.ndarray, origin_time: str | None) -> np.ndarray:
        # A model that is told the time of day learns more from all origins than from one a day.
        time = None if "day" in self.schema.cycles else origin_time
        return self.fit_to_learn_from(self.origins(rows, time))

    def fit_to_learn_from(self, origins: np.ndarray) -> np.ndarray:
        """Not those in a long gap, nor the few near a strange reading, which would decide a fit."""
        origins = origins[~self.stale[origins]]
        first, last = origins - self.schema.window + 1, origins + self.schema.horizon
        rows = covered(first, last, len(self._rows))
        ordinary = origins[count_marked(self.findings.strange(rows), first, last) == 0]
        return ordinary if 2 * len(ordinary) >= len(origins) else origins

    @cached_property
    def findings(self) -> Findings:
        """What the input check has to say, once `measure` has given the schema its profiles."""
        schema, found, channel = self.schema, [], 0
        measured = ~np.isnan(self.actual)
        for role in ("targets", "past", "known")[not schema.horizon :]:
            for column in getattr(schema, role):
                where, trace, finding = (column.name, role, channel), self.trace(column), None
                rows = schema.window + schema.horizon * (role == "known")
                if column.categories:
                    pause = np.inf if column.is_sparse else schema.max_gap + 1
                    finding = check_labels(*where, column.width, trace, pause)
                elif column.profile:
                    finding = check_numbers(*where, trace, column.profile, rows)
                if finding:
                    found.append(finding)
                    if role == "targets" and "frozen" in finding.marks:
                        measured[:, channel] &= ~finding.marks["frozen"]
                channel += column.width
        jumps = [f.shift.jumps for f in found if f.role == "targets" and f.shift is not None]
        self.windows.last_jump = self.tensor(last_marked(np.any(jumps, axis=0))) if jumps else None
        return Findings(measured, self.series, schema.window, found)

    def measure(self, rows: np.ndarray) -> None:
        """Note in the schema what is usual in these rows. What was strange sets no precedent."""
        first = np.maximum(self._rows - self.schema.window + 1, self.start)
        ordinary = rows & (count_marked(self.findings.strange(rows), first, self._rows) == 0)
        ordinary = ordinary if 2 * ordinary.sum() >= rows.sum() else rows
        for column in self.schema.inputs:
            column.closed = find_closed(self.table, pd.notna(self.table.columns[column.name]), rows)
        for column in self.schema.targets + self.schema.past + self.schema.known:
            if not column.categories:
                profile = Profile.measure(self.trace(column), ordinary, self.schema.window)
                column.profile = profile or column.profile
        del self.findings

    def estimable(self) -> np.ndarray:
        """Every row with a window behind it, but not in a long gap or at a closed time."""
        some = np.any([is_open(self.table, column.closed) for column in self.schema.inputs], axis=0)
        return self._rows[(self._rows - self.start >= self.schema.window - 1) & ~self.stale & some]

    def new_labels(self, name: str) -> list[str]:
        (column,) = (column for column in self.schema.inputs if column.name == name)
        return list(map(_as_text, pd.unique(self.table.columns[name][self._values(column) == -1])))

    def refuse_hopeless(self) -> None:
        """An input without a single plausible reading is in another unit, or another column."""
        for finding in self.findings.columns:
            if finding.role != "targets" and finding.profile and finding.held is not None:
                read = pd.notna(self.table.columns[finding.name])
                if (finding.profile.excess(finding.values[read]) > HOPELESS).all():
                    raise InputError(
                        f"every reading of {finding.name!r} is far outside those that the model "
                        "learnt from; is it in another unit?"
                    )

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

    def valid_range(self, name: str) -> list[float | None]:
        return list(self.table.spec.valid.get(name, [None, None]))

    def trace(self, column: Column) -> Trace:
        """For text, the values are the labels' positions."""
        readings = self._values(column)
        values, zero = self._filled(readings), np.zeros(len(readings))
        if not column.categories:
            centre, scale = np.array([column.centre, column.scale])[:, self._scaler]
            values, zero = _limited((values - centre) / scale), -centre / scale
        due = is_open(self.table, column.closed)
        if column not in self.schema.known:  # the last horizon is in no window, and may be to come
            due &= self._rows + self.schema.horizon < self.stop
        return Trace(readings, values, zero, self.start, due)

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
            positions = _positions(column.categories, list(map(_as_text, names)))
            return np.array([*positions, np.nan])[codes]
        if cells.dtype.kind != "f" and pd.notna(cells).any():
            raise InputError(
                f"{column.name!r} held numbers when the model was fitted, but here it is text; "
                "if some values mean missing, name them with `na`"
            )
        return cells if cells.dtype.kind == "f" else cells.astype(float)

    def _filled(self, values: np.ndarray) -> np.ndarray:
        source = last_marked(~np.isnan(values))
        return np.where(source >= self.start, values[source], np.nan)

    def _scaled(self, targets: np.ndarray) -> np.ndarray:
        scaled = (targets - self._centre[self._scaler]) / self._scale[self._scaler]
        return scaled.clip(-_LIMIT, _LIMIT).astype(np.float32)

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
                yield _limited((values - centre) / scale)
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
        last = last_marked(present)
        self.stale = (last < self.start) | (self._rows - last > schema.max_gap)
        resumes = np.roll(self.stale, 1) & ~self.stale
        return last_marked(resumes | (self._rows == self.start))

    def _nearest_series(self, name: str | None) -> int:
        """A series that was not in the training rows is scaled like the one it starts nearest."""
        first = self.table.frame.iloc[self.table.spans[name]].head(self.schema.window)
        distance = np.zeros(len(self.schema.series))
        for column in self.schema.inputs:
            if column.centre and first[column.name].dtype.kind == "f":
                away = np.abs(first[column.name].mean() - np.array(column.centre)) / column.scale
                distance += np.nan_to_num(away)
        return int(distance.argmin())


def _limited(scaled: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scaled), 0, scaled.clip(-_LIMIT, _LIMIT))


def _positions(labels: list[str], found: list[str]) -> list[int]:
    """Another letter case is the same label, unless the training rows had both."""
    known = {label.strip().casefold(): n for n, label in enumerate(labels)}
    known |= {label: number for number, label in enumerate(labels)}
    return [known.get(label, known.get(label.strip().casefold(), -1)) for label in found]


def _as_text(value: object) -> str:
    """A text column can arrive as numbers, when the only values in a short file are digits."""
    return f"{value:g}" if isinstance(value, float) else str(value)
