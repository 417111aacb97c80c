"""What the training windows were like, and what to do with a window that is unlike them all.

A model that has never seen a shutdown or a meter's reset takes one for an ordinary swing, and
forecasts its reversal for as long as it stays in the window.
"""

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import Batch, WindowLayout, Windows, spread_out

# Times the largest in any training window. An input that goes less far is likely a true lead.
_STRANGE_TARGET, _STRANGE_INPUT = 1.5, 4.0
_LEVEL_MARGIN = 0.5  # of the range of the training windows' means
_TINY = 1e-6
_MOST_WINDOWS_MEASURED = 32_768
_MOST_WINDOWS_SIFTED = 65_536


class Experience(nn.Module):
    """The extremes of each column over the training windows."""

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__()
        self.layout = layout
        self.reach = nn.Buffer(torch.zeros(4, layout.readings))
        self.reach_per_pace = nn.Buffer(torch.zeros(4, layout.readings))
        self.levels = nn.Buffer(torch.zeros(2, layout.readings))  # the lowest and highest mean

    def measure(self, windows: Windows, origins: Tensor) -> None:
        chunks = windows.chunks(spread_out(origins, _MOST_WINDOWS_MEASURED))
        stretches = (self._readings(windows.past(chunk)) for chunk in chunks)
        measured = [(_reach(each), _pace(each), each.mean(dim=0)) for each in stretches]
        reach, pace, mean = (torch.cat(parts, dim=-2) for parts in zip(*measured, strict=True))
        self.reach.copy_(reach.amax(dim=1))
        # Against the pace of a still window, any change would be vast.
        per_pace = reach / pace.maximum(pace.mean(dim=0))
        self.reach_per_pace.copy_(per_pace.nan_to_num(posinf=0).amax(dim=1))
        self.levels.copy_(torch.stack(mean.aminmax(dim=0)))

    def mended(self, batch: Batch) -> Batch:
        """Each strange column as if it had always been at the level of its last reading.

        Its jumps are taken out. If it has still moved too far, only the last reading is left.
        """
        origin, column, (_, _, largest_change, largest_span) = self._strange(batch.past)
        if not len(origin):
            return batch
        readings = batch.past[:, origin, column]
        changes = readings.diff(dim=0)
        changes = changes.where(changes.abs() <= largest_change, changes.median(dim=0).values)
        path = nn.functional.pad(changes.cumsum(dim=0), (0, 0, 1, 0))
        path *= _span(path) <= largest_span
        past = batch.past.clone()
        past[:, origin, column] = readings[-1] + (path - path[-1])
        return Batch(past, batch.ahead)

    def ordinary(self, windows: Windows, origins: Tensor) -> Tensor:
        """Not the few with something strange before or after them, which would decide a fit."""
        origins, kept = spread_out(origins, _MOST_WINDOWS_SIFTED), []
        for chunk in windows.chunks(origins):
            usual = torch.ones_like(chunk, dtype=torch.bool)
            for lead in {0, self.layout.horizon}:
                usual[self._strange(windows.past(chunk + lead))[0]] = False
            kept.append(chunk[usual])
        return torch.cat(kept) if 2 * sum(map(len, kept)) > len(origins) else origins

    def knows_levels(self, batch: Batch) -> Tensor:
        """For each origin, 1 if every column is at a level trained on, falling to 0 beyond."""
        mean, (lowest, highest) = self._readings(batch.past).mean(dim=0), self.levels
        beyond = (mean - mean.clamp(lowest, highest)).abs()
        margin = (_LEVEL_MARGIN * (highest - lowest)).clamp(min=_TINY)
        return (1 - (beyond / margin).amax(dim=1)).clamp(min=0)

    def _readings(self, past: Tensor) -> Tensor:
        return past[..., : self.layout.readings]

    def _strange(self, past: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The origin and the column of each strange stretch, and the limits of its reach."""
        readings, own = self._readings(past), self.layout.own
        reach, largest = _reach(readings), self.reach[:, None].clamp(min=_TINY)
        suspects = (reach > _STRANGE_TARGET * largest).any(dim=(0, 2)).nonzero().flatten()
        reach = reach[:, suspects]
        # In a series that grows, all changes grow together, and so do the limits.
        usual = largest.maximum(self.reach_per_pace[:, None] * _pace(readings[:, suspects]))
        excess = (reach / usual).amax(dim=0)
        strange = excess > _STRANGE_INPUT
        # A target may go as much further as an input that may have driven it.
        driving = nn.functional.pad(excess.where(~strange, 0)[:, own:], (0, 1), value=1.0)
        strange[:, :own] = excess[:, :own] > _STRANGE_TARGET * driving.amax(dim=1, keepdim=True)
        suspect, column = strange.nonzero(as_tuple=True)
        return suspects[suspect], column, _STRANGE_TARGET * usual[:, suspect, column]


def _reach(readings: Tensor) -> Tensor:
    """The largest change from row to row and the span, and both again without lone spikes.

    A spike in the training rows is no precedent for a step that lasts.
    """
    before, after = readings[:-2], readings[2:]
    median = readings[1:-1].clamp(before.minimum(after), before.maximum(after))
    views = (readings, median if len(median) else readings)
    return torch.stack([size for v in views for size in (_changes(v).amax(dim=0), _span(v))])


def _span(readings: Tensor) -> Tensor:
    return readings.amax(dim=0) - readings.amin(dim=0)


def _changes(readings: Tensor) -> Tensor:
    return readings.diff(dim=0, prepend=readings[:1]).abs_()


def _pace(readings: Tensor) -> Tensor:
    """The usual change from row to row, which a few jumps do not alter."""
    changes = _changes(readings)
    upper_quartile = changes.kthvalue(max(1, 3 * len(changes) // 4), dim=0).values
    return changes.minimum(upper_quartile).mean(dim=0)
