"""A forecast of each target from its own long history: a mixture of structural models.

A candidate is a Box-Cox transform and a sum of noise, an AR(1) term, a random walk, a damped
slope, a drift, slowly changing seasons (Harvey, 1989) and, for months, the effects of working days
and Easter. Its changes from row to row are stationary, so one Cholesky factor gives its exact
forecast and likelihood for any length of history. Nothing is optimised: candidates are drawn from
a prior, and weighted by their errors on the training windows and the latest rows' likelihood.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.cycles import moving_days_autocorrelation
from cwt_ext.forecast.data.windows import WindowLayout, Windows, spread_out

# The mean and standard deviation of each parameter's logarithm; for the power, of its logit.
# They are rounded from the best for series of the M1, M3 and tourism competitions.
_PRIOR = {
    "power": (-0.4, 1.5),
    "noise": (0.0, 2.5),
    "walk": (-2.5, 2.0),
    "ar": (-1.0, 2.0),
    "ar_rows": (1.5, 1.5),
    "slope": (-4.5, 3.5),
    "slope_rows": (1.0, 1.0),
    "drift": (-4.5, 2.0),
}
_SEASON_PRIOR = {
    "fixed": (1.5, 3.0),
    "changing": (-2.0, 3.0),
    "changing_seasons": (4.0, 1.5),
    "roughness": (0.0, 2.0),
}
_MOVING_DAYS_PRIOR = {"working_days": (-1.5, 2.5), "easter": (-3.0, 2.5)}
_MOST_DRAWN, _FEWEST_KEPT = 1_024, 8
# Candidates × rows², which is the size of their filters.
_MOST_DRAWN_ENTRIES, _MOST_ENTRIES_AT_ONCE, _MOST_KEPT_ENTRIES = 1 << 26, 1 << 24, 1 << 21
_MOST_FILTERED = 1 << 25  # candidates × training windows × rows
_VALUES_PER_CHUNK = 1 << 19
_SCORED_WINDOWS = 512
_MOST_EVIDENCE = 200  # independent errors; no candidate is true, so more would only leave one
_OUTLIER_LIMIT, _CLEANED_ROWS, _CLEANING_STEPS = 2.5, 160, 6  # the limit is in mean residuals
_RECENT_ROWS, _FORGETTING, _TEMPERATURE = 64, 0.96, 2.0


class Filters(NamedTuple):
    power: Tensor  # (candidates, 1, 1)
    whitening: Tensor  # (candidates, rows, rows): from changes to independent shocks
    discounts_outliers: bool  # as the first candidate sees them


class StructuralMixture(nn.Module):
    candidates: Tensor  # (candidates, parameters), in the order of the priors
    log_counts: Tensor  # how many of the drawn candidates each stands for
    log_weights: Tensor

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__()
        self.layout = layout
        self._prior = [*_PRIOR.values(), *[*_SEASON_PRIOR.values()] * len(layout.seasons)]
        if layout.moving_days:
            self._prior += _MOVING_DAYS_PRIOR.values()
        self.candidates = nn.Buffer(torch.zeros(0, len(self._prior)))
        self.log_counts = nn.Buffer(torch.zeros(0))
        self.log_weights = nn.Buffer(torch.zeros(0))
        self.discounts_outliers = nn.Buffer(torch.tensor(False))
        self._filters: Filters | None = None
        self.register_load_state_dict_pre_hook(StructuralMixture._make_room)

    def forward(self, windows: Windows, origins: Tensor) -> Tensor:
        """(origins, steps, targets). Many origins at once are far cheaper than a few at a time."""
        layout = self.layout
        forecast = windows.inputs.new_zeros(len(origins), layout.targets, layout.steps)
        if self._filters is None or self._filters.power.device != windows.device:
            self._filters = self._filters_of(self.candidates)
        for at, forecasts, likelihood in _run(self._filters, windows, origins, _RECENT_ROWS):
            weights = (self.log_weights[:, None, None] + likelihood / _TEMPERATURE).softmax(dim=0)
            forecast[at] = (weights[..., None] * forecasts).sum(dim=0)
        return forecast.mT

    def choose(self, windows: Windows, origins: Tensor) -> None:
        """Draw candidates, and keep as many as are cheap to run."""
        layout = self.layout
        if not layout.own or layout.context < 2:
            return
        entries = (layout.context + layout.horizon) ** 2
        drawn = min(_MOST_DRAWN, max(_FEWEST_KEPT, _MOST_DRAWN_ENTRIES // entries))
        sobol = torch.quasirandom.SobolEngine(len(self._prior), scramble=True, seed=0)
        mean, deviation = torch.tensor(self._prior).T
        normal = torch.special.ndtri(sobol.draw(drawn).clamp(1e-4, 1 - 1e-4))
        candidates = (mean + deviation * normal).to(windows.device)
        self.discounts_outliers.fill_(False)
        scores = self._scores(candidates, windows, origins)
        values = max(1, len(origins)) * layout.targets * layout.context
        kept = max(_FEWEST_KEPT, min(_MOST_KEPT_ENTRIES // entries, _MOST_FILTERED // values))
        sample, self.log_counts = priority_sample(scores, kept)
        self.candidates, self._filters = candidates[sample], None
        plain = self.log_counts + scores[sample]
        self.discounts_outliers.fill_(True)
        self.reweigh(windows, origins)
        if self.log_weights.logsumexp(0) <= plain.logsumexp(0):
            self.discounts_outliers.fill_(False)
            self.log_weights = plain

    def reweigh(self, windows: Windows, origins: Tensor) -> None:
        self.log_weights = self.log_counts + self._scores(self.candidates, windows, origins)

    def _scores(self, candidates: Tensor, windows: Windows, origins: Tensor) -> Tensor:
        """Log weights, by the squared error over the horizon, in the table's units."""
        layout, errors = self.layout, candidates.new_zeros(len(candidates))
        if not len(origins) or not len(candidates):
            return errors
        evidence = min(_MOST_EVIDENCE, len(origins) / math.sqrt(layout.steps))
        # Before it has seen a season twice, every candidate errs alike.
        lengths = windows.history_lengths(origins)
        enough = lengths.median().clamp(max=2 * max(layout.seasons, default=0))
        origins = spread_out(origins[lengths >= enough], _SCORED_WINDOWS)
        weight = windows.size[origins, :, None].square()
        actual = windows.actual(origins).mT
        at_once = max(1, _MOST_ENTRIES_AT_ONCE // (layout.context + layout.horizon) ** 2)
        for some, error in zip(candidates.split(at_once), errors.split(at_once), strict=True):
            for at, forecasts, _ in _run(self._filters_of(some), windows, origins, recent=0):
                error += ((forecasts - actual[at]).square() * weight[at]).nansum(dim=(1, 2, 3))
        return -evidence / (2 * _TEMPERATURE) * errors.clamp(1e-30, 1e30).log()

    def _filters_of(self, candidates: Tensor) -> Filters:
        layout = self.layout
        by_lag = autocovariance(candidates, layout.seasons, layout.context - 1 + layout.horizon)
        power = (1.2 * candidates[:, 0, None, None].sigmoid()).clamp(0.01, 1)
        return Filters(power, whitening(by_lag), bool(self.discounts_outliers))

    def _make_room(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """How many candidates are kept depends on the table."""
        count = len(state.get(f"{prefix}candidates", ()))
        self.candidates = self.candidates.new_zeros(count, len(self._prior))
        self.log_counts = self.log_counts.new_zeros(count)
        self.log_weights, self._filters = self.log_weights.new_zeros(count), None


def priority_sample(log_weights: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Positions, the heaviest first, and the logarithm of how many each stands for.

    The heaviest alone would be much alike. So the light are drawn by lot, and those drawn carry
    the weight of the rest (Duffield, Lund and Thorup's priority sampling).
    """
    lots = torch.rand(len(log_weights), generator=torch.Generator().manual_seed(0))
    priorities = log_weights - lots.to(log_weights).log()
    ranked, order = nn.functional.pad(priorities, (0, 1), value=-math.inf).sort(descending=True)
    sample = order[: min(size, len(log_weights))]
    sample = sample[log_weights[sample].argsort(descending=True, stable=True)]
    return sample, (ranked[len(sample)] - log_weights[sample]).clamp(min=0)


def autocovariance(candidates: Tensor, seasons: tuple[int, ...], lags: int) -> Tensor:
    """Of the changes from row to row: (candidates, lags)."""
    values = candidates.double().exp().T[..., None]
    _, noise, walk, ar, ar_rows, slope, slope_rows, drift = values[: len(_PRIOR)]
    lag = torch.arange(-1, lags + 1, dtype=torch.float64, device=values.device).abs()
    stationary = noise * (lag == 0) + ar * torch.exp(-lag / ar_rows)
    end = len(_PRIOR) + len(seasons) * len(_SEASON_PRIOR)
    seasonal = values[len(_PRIOR) : end].unflatten(0, (len(seasons), len(_SEASON_PRIOR)))
    for season, (fixed, changing, lasting, roughness) in zip(seasons, seasonal, strict=True):
        apart = torch.sin(math.pi * lag / season) / math.sin(math.pi / season)
        size = fixed + changing * lasting * torch.exp(-lag / (season * lasting))
        stationary += size * torch.exp(-roughness * apart**2)
    if len(moving_days := values[end:]):
        by_lag = moving_days_autocorrelation().take(lag.long().tolist(), axis=1, mode="wrap")
        stationary += moving_days[..., 0].T @ values.new_tensor(by_lag)
    lag = lag[1:-1]
    trend = walk * (lag == 0) + slope * torch.exp(-lag / slope_rows) + drift
    return trend - stationary.diff(n=2)


def whitening(by_lag: Tensor) -> Tensor:
    """The inverse Cholesky factors of these Toeplitz covariances, by Levinson's recursion."""
    count, rows = by_lag.shape
    correlation = (by_lag / (by_lag[:, :1] * (1 + 1e-9))).T.contiguous()
    factor = by_lag.new_zeros(count, rows, rows, dtype=torch.float32)
    factor[:, 0, 0] = 1
    # The weights that give a row's shock, from the oldest row to the row itself.
    weights, variance = by_lag.new_zeros(rows, count), by_lag.new_ones(count)
    weights[-1] = 1
    for row in range(1, rows):
        reflection = torch.linalg.vecdot(weights[-row:], correlation[1 : row + 1], dim=0) / variance
        weights[-row - 1 : -1].addcmul_(weights[-row:].flip(0), reflection, value=-1)
        variance.addcmul_(variance, reflection.square(), value=-1)
        factor[:, row, : row + 1] = (weights[-row - 1 :] * variance.rsqrt()).T
    return nn.functional.hardshrink(factor, 1e-12)  # subnormal numbers would slow every product


def outliers(values: Tensor, factor: Tensor) -> Tensor:
    """How much of each value is a passing outlier, such as a holiday: (series, rows).

    This is Huber's estimate: what exceeds a limit, of a row's residual given all the others. So
    a spike is told from a step as soon as a row follows it. `factor` whitens the changes.
    """
    seen = values.shape[1] - 1
    late = slice(max(0, seen - _CLEANED_ROWS), seen)
    shocks = values.diff(dim=1) @ factor[late, :seen].T
    spikes = -nn.functional.pad(factor[late, late], (0, 1)).diff(dim=1)  # the shocks of each
    size = spikes.norm(dim=0)
    spikes = spikes / size
    residuals, overlap = shocks @ spikes, spikes.T @ spikes
    limit = _OUTLIER_LIMIT * residuals.abs().mean(dim=1, keepdim=True)
    found = torch.zeros_like(residuals)
    for _ in range(_CLEANING_STEPS):  # proximal gradient steps, halved since neighbours overlap
        found += (residuals - found @ overlap) / 2
        found -= found.clamp(-limit / 2, limit / 2)
    return nn.functional.pad(found / size, (late.start + 1, 0))


def _run(
    filters: Filters, windows: Windows, origins: Tensor, recent: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Positions in `origins`, with `_forecast` for them, a length of history at a time."""
    layout = windows.layout
    lengths = windows.history_lengths(origins)
    for length in lengths.unique().tolist():
        size = _VALUES_PER_CHUNK // (len(filters.power) * (length + layout.steps) * layout.targets)
        for at in (lengths == length).nonzero()[:, 0].split(max(32, size)):
            history = windows.history(origins[at], length).flatten(1).T.contiguous()
            zero = windows.zero[origins[at]].view(-1, 1)
            results = _forecast(filters, history, zero, layout.steps, min(recent, length - 1))
            yield at, *(each.unflatten(1, (len(at), -1)) for each in results)


def _forecast(
    filters: Filters, history: Tensor, zero: Tensor, steps: int, recent: int
) -> tuple[Tensor, Tensor]:
    """From (series, rows) to (candidates, series, steps), and the `recent` rows' log likelihood."""
    power, factor, discounts_outliers = filters
    last, seen = history[:, -1:], history.shape[1] - 1
    lowest, highest = history.aminmax(dim=1, keepdim=True)
    # The transform is about a base: zero, or a little below if readings come near it. For a
    # target that goes below zero the base is so far down that every power is alike.
    base = torch.minimum(zero, lowest - 0.1 * (history.mean(dim=1, keepdim=True) - zero))
    level = (last - base).where(lowest >= zero - 1e-4, 1e3 * (highest - lowest)) + 1e-6
    logs = ((history - last) / level).clamp_(min=-0.999999).log1p_()
    if discounts_outliers:
        first = (power[0] * logs).expm1_()
        logs = (first - outliers(first, factor[0])).clamp_(min=-0.999999).log1p_() / power[0]
    values = (power * logs).expm1_()
    changes = values.diff(dim=2)

    past, ahead = slice(seen - recent, seen), slice(seen, seen + steps)
    shocks = changes @ factor[:, past.start : ahead.stop, :seen].mT
    # The forecast is the changes to come that would leave no shock.
    coming = torch.linalg.solve_triangular(
        factor[:, ahead, ahead].mT, -shocks[..., recent:], upper=True, left=False
    )
    moves = coming.cumsum(dim=2).add_(values[..., -1:]).clamp_(min=-0.999).log1p_() / power
    forecasts = last + level * moves.clamp_(max=4).expm1_()

    weight = _FORGETTING ** torch.arange(recent - 1, -1, -1, device=history.device)
    variance = (shocks[..., :recent] / power).square_() @ weight + 1e-30
    precision = factor.diagonal(dim1=1, dim2=2)[:, past].log() @ weight
    jacobian = (power[..., 0] - 1) * (logs[:, 1:][:, past] @ weight)
    return forecasts, jacobian + precision[:, None] - weight.sum() / 2 * variance.log()
