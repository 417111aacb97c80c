"""A scaled table as tensors, and the windows gathered from it batch by batch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_VALUES_PER_CHUNK = 1 << 20

Edit = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""New values of a channel, given its values and rows, each (rows, origins), and the origins."""


@dataclass(frozen=True)
class WindowLayout:
    """The sizes of a task. Channels run: targets, past inputs, known inputs, calendar, flags."""

    window: int
    horizon: int
    season: int
    targets: int
    past: int
    known: int
    calendar: int
    flags: int
    context: int = 1  # the most rows of the targets' own past that a forecast reads
    seasons: tuple[int, ...] = ()  # those that fit in the context
    moving_days: bool = False  # rows are months, whose working days and Easter move

    @property
    def leads(self) -> range:
        """How far each forecast step lies from the origin; a soft sensor has only step 0."""
        return range(min(1, self.horizon), self.horizon + 1)

    @property
    def steps(self) -> int:
        return len(self.leads)

    @property
    def own(self) -> int:
        """The channels that hold the targets' own past, which a soft sensor does not see."""
        return self.targets if self.horizon else 0

    @property
    def readings(self) -> int:
        return self.own + self.past + self.known

    @property
    def ahead(self) -> int:
        """The channels whose values over the horizon are known at the origin."""
        return self.known + self.calendar

    @property
    def channels(self) -> int:
        return self.readings + self.calendar + self.flags


class Batch(NamedTuple):
    """Everything that may be known at some origins. It holds no NaN."""

    past: Tensor  # (window, origins, channels), time first; the last row is the origin
    ahead: Tensor  # (origins, steps, known + calendar)


@dataclass
class Windows:
    """All series end to end, one row per step. An origin is the number of a window's last row."""

    layout: WindowLayout
    inputs: Tensor  # (rows, channels), filled from the past
    targets: Tensor  # (rows, targets), NaN where there is no reading
    latest: Tensor  # (rows, targets), the last reading so far
    start: Tensor  # (rows,), the first row of the series
    earliest: Tensor  # (rows,), the first row since the last long gap
    zero: Tensor  # (rows, targets), what a reading of 0 is when scaled
    size: Tensor  # (rows, targets), the scale of the series, relative to the largest
    last_jump: Tensor | None = None  # (rows,), of a target; the input check sets it
    edits: Mapping[int, Edit] | None = None  # by channel; the input check sets them
    memo: "Memo | None" = None  # shared by windows whose edits of the targets are the same

    def __post_init__(self) -> None:
        layout = self.layout
        self._lags = torch.arange(1 - layout.window, 1, device=self.device)[:, None]
        self._leads = torch.tensor(layout.leads, device=self.device)
        self._ahead = self.inputs[:, layout.own + layout.past : layout.readings + layout.calendar]

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def gather(self, origins: Tensor) -> Batch:
        rows = origins[:, None] + self._leads
        ahead = _take(self._ahead, rows)
        if self.edits:
            self.edited(ahead.transpose(0, 1), rows.T, origins, self.layout.own + self.layout.past)
        return Batch(self.past(origins), ahead)

    def past(self, origins: Tensor) -> Tensor:
        """A window that would reach across a long gap repeats the first row after it instead."""
        rows = torch.maximum(origins + self._lags, self.earliest[origins])
        return self.edited(_take(self.inputs, rows), rows, origins)

    def edited(self, values: Tensor, rows: Tensor, origins: Tensor, first: int = 0) -> Tensor:
        """Apply `edits` in place to gathered values: (rows, origins, channels from `first`)."""
        for channel, edit in (self.edits or {}).items():
            if 0 <= channel - first < values.shape[2]:
                own = values[..., channel - first]
                own.copy_(torch.from_numpy(edit(*(t.cpu().numpy() for t in (own, rows, origins)))))
        return values

    def history_lengths(self, origins: Tensor) -> Tensor:
        """How many rows of its context each origin has. Past the window, it ends at a jump."""
        first = self.earliest[origins]
        if self.last_jump is not None:
            first = first.maximum(self.last_jump[origins].minimum(origins + self._lags[0]))
        return (origins - first + 1).clamp(1, self.layout.context)

    def history(self, origins: Tensor, length: int) -> Tensor:
        """The targets' own past: (length, origins, targets)."""
        rows = origins + torch.arange(1 - length, 1, device=self.device)[:, None]
        return self.edited(_take(self.inputs[:, : self.layout.own], rows), rows, origins)

    def from_own_past(
        self, forecast: Callable[["Windows", Tensor], Tensor], origins: Tensor
    ) -> Tensor:
        """A `forecast` that reads only the targets, and so need not be made again for each edit."""
        if (memo := self.memo) is None:
            return forecast(self, origins)
        if len(new := origins[~torch.isin(origins, memo.origins.to(origins))]):
            values = forecast(self, new)
            memo.origins, order = torch.cat([memo.origins.to(new), new]).sort()
            memo.values = torch.cat([memo.values.to(values), values])[order]
        return memo.values[torch.searchsorted(memo.origins, origins.contiguous())]

    def actual(self, origins: Tensor) -> Tensor:
        """What happened: (origins, steps, targets), NaN where there is no reading."""
        return _take(self.targets, origins[:, None] + self._leads)

    def excerpts(self, origins: Tensor) -> tuple["Windows", Tensor]:
        """For each origin, a copy of all the rows that a model reads; and the origins in them."""
        before = max(self.layout.window, self.layout.season, self.layout.context) - 1
        offsets = torch.arange(-before, self.layout.horizon + 1, device=self.device)
        rows = torch.maximum(origins[:, None] + offsets, self.start[origins, None])
        moved = torch.arange(len(origins), device=self.device) * len(offsets) + before

        def rebased(marks: Tensor) -> Tensor:
            return (moved + (marks[origins] - origins).clamp(-before)).repeat_interleave(
                len(offsets)
            )

        names = ("inputs", "targets", "latest", "zero", "size")
        copies = {name: getattr(self, name)[rows.flatten()] for name in names}
        if self.last_jump is not None:
            copies["last_jump"] = rebased(self.last_jump)
        copies |= {"start": rebased(self.start), "earliest": rebased(self.earliest)}
        return replace(self, **copies), moved

    def chunks(self, origins: Tensor) -> Iterator[Tensor]:
        """Cut `origins` into pieces whose windows take a few megabytes."""
        layout = self.layout
        values = (layout.window + layout.steps) * max(layout.channels + layout.targets, 64)
        yield from origins.split(max(16, _VALUES_PER_CHUNK // values))


class Memo:
    """Forecasts that have been made, in the order of their origins."""

    def __init__(self) -> None:
        self.origins, self.values = torch.zeros(0), torch.zeros(0)


def spread_out(origins: Tensor, limit: int) -> Tensor:
    """At most `limit` of `origins`, in order; drawn, since a stride could lock onto a season."""
    if len(origins) <= limit:
        return origins
    drawn = torch.randperm(len(origins), generator=torch.Generator().manual_seed(0))[:limit]
    return origins[drawn.sort().values.to(origins.device)]


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
