"""Which inputs move a forecast, which way and at what lag, found by editing a model's windows.

Nothing here looks inside a model, and no actual value is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.cycles import calendar_width
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.data.schema import Column, Schema
from cwt_ext.forecast.data.windows import Memo, Windows, spread_out
from cwt_ext.forecast.models import Model

CALENDAR = "(calendar)"
_ORIGINS, _FEWEST_ORIGINS = 256, 12
_MOST_SWAPS = 4_096  # forecasts, over all inputs
_MOST_TRACED, _LEAST_SHARE_TRACED = 8, 0.02
_MOST_LAGS = 200
_MOST_VALUES_COPIED = 1 << 24
_STEP = 0.5  # standard deviations: more than trees ignore, less than saturates a network
_ONE_WAY = 0.5  # the mean response over the mean size of the responses


@dataclass(frozen=True)
class _Input:
    name: str
    channels: slice
    column: Column | None = None
    is_target: bool = False
    is_known: bool = False
    reach: int = 1  # the rows of it that a forecast reads


def find_drivers(model: Model, data: Dataset, origins: np.ndarray) -> dict[str, Any]:
    """`importance` is each input's share, as a mean over the targets; `targets` has the details."""
    schema, inputs = data.schema, _inputs(data.schema)
    if len(origins) < 2:
        needed = schema.window + schema.horizon + 1
        raise InputError(f"an explanation needs {needed} rows or more; the table has too few")
    count = np.clip(_MOST_SWAPS // len(inputs), _FEWEST_ORIGINS, _ORIGINS)
    sample = spread_out(data.tensor(origins), int(count))
    probe = _Probe(model, data.windows, sample)
    sizes = np.array([probe.swapped(each) for each in inputs])  # (inputs, targets)
    shares = sizes / np.maximum(sizes.sum(axis=0), np.finfo(float).tiny)

    leading = np.argsort(-shares.max(axis=1), kind="stable")[:_MOST_TRACED]
    tracer = cache(partial(_Tracer, probe, data, sample))
    traced = {
        n: tracer(min(inputs[n].reach, _MOST_LAGS)).trace(inputs[n])
        for n in leading
        if shares[n].max() >= _LEAST_SHARE_TRACED
    }

    def driver(place: int, target: int) -> dict[str, Any]:
        share = float(shares[place, target])
        found = traced[place][target] if place in traced and share >= _LEAST_SHARE_TRACED else {}
        unknown = dict.fromkeys(("direction", "lag", "slope", "labels"))
        return {"input": inputs[place].name, "share": share} | unknown | found

    overall = shares.mean(axis=1)
    return {
        "importance": {inputs[n].name: float(overall[n]) for n in np.argsort(-overall)},
        "origins": len(sample),
        "targets": {
            column.name: [driver(place, target) for place in np.argsort(-shares[:, target])]
            for target, column in enumerate(schema.targets)
        },
    }


def _inputs(schema: Schema) -> list[_Input]:
    inputs, first, own = [], 0, schema.layout.own
    known = {column.name for column in schema.known}
    for place, column in enumerate(schema.inputs):
        channels = slice(first, first := first + column.width)
        is_target, is_known = place < own, column.name in known
        reach = max(schema.window, schema.context * is_target) + schema.horizon * is_known
        inputs.append(_Input(column.name, channels, column, is_target, is_known, reach))
    if width := calendar_width(schema.cycles):
        inputs.append(_Input(CALENDAR, slice(first, first + width)))
    return inputs


class _Probe:
    """The forecasts from some origins, each with its own copy of its rows, which can be edited."""

    def __init__(self, model: Model, windows: Windows, origins: Tensor) -> None:
        self.model = model
        self._windows, self._origins = windows.excerpts(origins)
        length = len(self._windows.inputs) // len(origins)
        self._shape = (len(origins), length, -1)
        self._offsets = torch.arange(length, device=origins.device) - self._origins[0]
        self._same_targets = replace(self._windows, memo=Memo())  # on the same tensors
        self._unedited = model.predict(self._same_targets, self._origins)

    def change(self, of: _Input, edit: Callable[[Tensor], Tensor]) -> np.ndarray:
        """How the forecasts move when `edit` replaces an input's (origins, rows, channels)."""
        windows = self._windows if of.is_target else self._same_targets
        tables = [windows.inputs, *([windows.latest, windows.targets] if of.is_target else [])]
        views = [table.view(self._shape)[..., of.channels] for table in tables]
        originals = [view.clone() for view in views]
        for view, original in zip(views, originals, strict=True):
            view.copy_(edit(original))
        forecast = self.model.predict(windows, self._origins)
        for view, original in zip(views, originals, strict=True):
            view.copy_(original)
        return (forecast - self._unedited).cpu().double().numpy()

    def swapped(self, of: _Input) -> np.ndarray:
        """For each target, how far it moves (RMS) when the input is that of another origin."""
        order = torch.randperm(len(self._origins), generator=torch.Generator().manual_seed(0))
        donors = order.roll(1)[order.argsort()].to(self._origins.device)
        return np.sqrt(np.square(self.change(of, lambda rows: rows[donors])).mean(axis=(0, 1)))

    def step_response(self, of: _Input, starts: Tensor) -> np.ndarray:
        """The change per scaled unit of a step that begins `starts` rows after each origin."""
        at_origin = self._windows.inputs[self._origins, of.channels]
        sizes = torch.where(at_origin > 0.5, -_STEP, _STEP)  # towards the middle of its range
        steps = sizes[..., None] * self._rows_from(starts)
        return self.change(of, lambda rows: rows + steps) / sizes[..., None].cpu().numpy()

    def relabelled(self, of: _Input, starts: Tensor, label: int) -> np.ndarray:
        """The change when text has one of its labels from `starts` rows after each origin."""
        one_hot = torch.eye(of.channels.stop - of.channels.start, device=starts.device)[label]
        return self.change(of, lambda rows: torch.where(self._rows_from(starts), one_hot, rows))

    def _rows_from(self, starts: Tensor) -> Tensor:
        return (self._offsets >= starts[:, None])[..., None]


class _Tracer:
    """Finds the direction and lag of an input within `lags` rows, for each target."""

    def __init__(self, probe: _Probe, data: Dataset, origins: Tensor, lags: int) -> None:
        self._probe, self._data, self._origins, self._lags = probe, data, origins, lags
        self._leads = np.array(data.schema.layout.leads)
        self._few = spread_out(origins, max(2, _MOST_LAGS // self._lags))  # each tries every lag
        layout = data.schema.layout
        values = (
            len(self._few) * (max(layout.window, layout.context) + layout.steps) * layout.channels
        )
        self._lags_at_once = int(np.clip(_MOST_VALUES_COPIED // values, 1, lags))
        self._units = np.array([np.mean(target.scale) for target in data.schema.targets])

    def trace(self, of: _Input) -> list[dict[str, Any]]:
        if of.column is None:
            return [{} for _ in self._units]
        if of.column.categories:
            return self._trace_text(of, of.column.categories)
        lags, start = self._lags_and_strongest_start(of, self._copies.step_response)
        responses = self._probe.step_response(of, torch.full_like(self._origins, start))
        responses *= self._units / np.mean(of.column.scale)
        return [{"lag": lag} | _slope(responses[..., target]) for target, lag in enumerate(lags)]

    @cached_property
    def _copies(self) -> _Probe:
        return _Probe(self._probe.model, self._data.windows, self._few.repeat(self._lags_at_once))

    def _lags_and_strongest_start(
        self, of: _Input, respond: Callable[[_Input, Tensor], np.ndarray]
    ) -> tuple[list[int], int]:
        """An edit that starts one row earlier adds that row's effect, which gives the lag."""
        starts = self._leads[-1] * of.is_known - np.arange(self._lags)
        few, count = len(self._few), self._lags_at_once
        batches = np.resize(starts, (-(-self._lags // count), count)).repeat(few, axis=1)
        responses = np.concatenate([respond(of, self._data.tensor(batch)) for batch in batches])
        responses = responses.reshape(-1, few, *responses.shape[1:])[: self._lags]
        impulses = np.square(np.diff(responses, axis=0, prepend=0)).sum(axis=1)
        lags = (self._leads - starts[:, None]).clip(0).ravel()
        by_lag = [np.bincount(lags, each.ravel()) for each in np.moveaxis(impulses, -1, 0)]
        strongest = np.square(responses).sum(axis=(1, 3)).max(axis=1).argmax()
        return np.argmax(by_lag, axis=1).tolist(), int(starts[strongest])

    def _trace_text(self, of: _Input, labels: list[str]) -> list[dict[str, Any]]:
        """The lag is that of the label that matters most; effects are those on the first step."""

        def changes(lag: int) -> np.ndarray:
            starts = torch.full_like(self._origins, self._leads[0] - lag)
            each = [self._probe.relabelled(of, starts, n)[:, 0] for n in range(len(labels))]
            return np.array(each)  # (labels, origins, targets)

        strongest = int(np.square(changes(self._lags)).sum(axis=(1, 2)).argmax())
        respond = partial(self._copies.relabelled, label=strongest)
        lags, _ = self._lags_and_strongest_start(of, respond)
        effects = {lag: (changes(lag).mean(axis=1) * self._units).T.tolist() for lag in set(lags)}
        return [
            {"lag": lag, "labels": dict(zip(labels, effects[lag][target], strict=True))}
            for target, lag in enumerate(lags)
        ]


def _slope(responses: np.ndarray) -> dict[str, Any]:
    """From (origins, steps), at the step that responds most."""
    response = responses[:, np.square(responses).sum(axis=0).argmax()]
    slope = float(response.mean())
    is_one_way = abs(slope) > _ONE_WAY * np.abs(response).mean()
    return {"direction": ("up" if slope > 0 else "down") if is_one_way else "mixed", "slope": slope}
