"""The training loop: AdamW on one flat vector, weight averaging and early stopping.

A step lasts a millisecond or two, so an optimiser that visits each parameter would be a large
part of it. With every parameter a view of one vector, an update is a handful of operations and
the whole state of a run is `TrainingState`. A step reads nothing back from the device.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cwt_ext.errors import InputError
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.ranks import Ranks
from cwt_ext.forecast.training.run import TrainingRun
from cwt_ext.forecast.training.state import Epoch, TrainingState

_BETAS = (0.9, 0.99)
_EPSILON = 1e-8
_AVERAGED_EPOCHS = 2
# An epoch is one pass, but checks on validation rows should be neither noisy nor far apart.
_FEWEST_BATCHES_PER_EPOCH = 24
_MOST_WINDOWS_PER_EPOCH = 8_192

EpochCallback = Callable[[Epoch, int], None]
"""Called after each epoch, with the most epochs that there can be."""


class Objective(Protocol):
    """What is trained. Neither method draws random numbers."""

    network: nn.Module

    def loss(self, origins: Tensor) -> Tensor:
        """The training loss, summed over `origins`, so that parts of a batch add up."""

    def validation_loss(self, origins: Tensor) -> Tensor:
        """The loss that chooses the epoch, summed likewise."""


def best_epoch(history: list[Epoch]) -> int:
    """The epoch with the least validation loss; the last, if nothing was validated."""
    return min(history, key=lambda e: (e.validation_loss or 0.0, -e.number)).number


def train(
    objective: Objective,
    origins: Tensor,
    validation: Tensor | None,
    settings: Settings,
    progress: EpochCallback | None = None,
    run: TrainingRun | None = None,
) -> list[Epoch]:
    """Leave the network with its best averaged weights, or its last without `validation`.

    Every decision rests on sums over all ranks, so they all make it alike.
    """
    run = run or TrainingRun()
    state = TrainingState.start(objective.network)
    parameters = list(objective.network.parameters())
    with run.training(state):
        while not _is_finished(state.history, settings):
            number = len(state.history) + 1
            order = epoch_order(origins, settings, number)
            batches = order.split(settings.batch_size)
            objective.network.train()
            for batch in batches[state.batches :]:
                totals = run.ranks.all_reduce(_totals(objective, parameters, run.ranks.part(batch)))
                gradient = totals[:-1].div_(len(batch))
                _step(state, gradient, settings, _AVERAGED_EPOCHS * len(batches))
                state.loss += totals[-1]
                state.batches += 1
                run.after_step(state)

            objective.network.eval()
            validation_loss = _validate(objective, state, validation, run.ranks)
            epoch = Epoch(number, state.loss.item() / len(order), validation_loss)
            _require_finite(epoch, state, settings, run)
            _close_epoch(state, epoch)
            run.save()
            if progress:
                progress(epoch, settings.epochs)
    state.weights.copy_(state.best)
    return state.history


def epoch_order(origins: Tensor, settings: Settings, epoch: int) -> Tensor:
    """The origins of an epoch in training order: a function of the seed and the epoch alone."""
    random = np.random.default_rng([settings.seed, epoch])
    batch_size = min(settings.batch_size, len(origins))
    count = max(min(len(origins), _MOST_WINDOWS_PER_EPOCH), _FEWEST_BATCHES_PER_EPOCH * batch_size)
    passes = [random.permutation(len(origins)) for _ in range(math.ceil(count / len(origins)))]
    return origins[torch.from_numpy(np.concatenate(passes)[:count]).to(origins.device)]


def _is_finished(history: list[Epoch], settings: Settings) -> bool:
    waited = len(history) - best_epoch(history) if history else 0
    return len(history) >= settings.epochs or waited >= settings.patience


def _totals(objective: Objective, parameters: list[nn.Parameter], origins: Tensor) -> Tensor:
    """The gradient and then the loss, summed over `origins`: one message to the other ranks."""
    if not len(origins):
        return parameters[0].new_zeros(sum(each.numel() for each in parameters) + 1)
    loss = objective.loss(origins)
    gradients = torch.autograd.grad(loss, parameters)
    return torch.cat([each.flatten() for each in (*gradients, loss.detach())])


def _step(state: TrainingState, gradient: Tensor, settings: Settings, averaged_steps: int) -> None:
    state.step += 1
    if settings.clip:
        gradient.mul_((settings.clip / gradient.norm()).clamp_(max=1))
    state.momentum.lerp_(gradient, 1 - _BETAS[0])
    state.variance.lerp_(gradient.square_(), 1 - _BETAS[1])
    momentum_bias, variance_bias = (1 - beta**state.step for beta in _BETAS)
    size = state.variance.sqrt().add_(_EPSILON)
    rate = settings.lr * math.sqrt(variance_bias) / momentum_bias
    state.weights.mul_(1 - settings.lr * settings.weight_decay)
    state.weights.addcdiv_(state.momentum, size, value=-rate)
    # Early on the average forgets faster, or it would be mostly the random start.
    state.averaged.lerp_(state.weights, max(1 / averaged_steps, 3 / (state.step + 2)))


@torch.no_grad()
def _validate(
    objective: Objective, state: TrainingState, origins: Tensor | None, ranks: Ranks
) -> float | None:
    if origins is None:
        return None
    current = state.weights.clone()
    state.weights.copy_(state.averaged)
    part = ranks.part(origins)
    loss = objective.validation_loss(part) if len(part) else torch.zeros_like(state.loss)
    state.weights.copy_(current)
    return ranks.all_reduce(loss).item() / len(origins)


def _close_epoch(state: TrainingState, epoch: Epoch) -> None:
    state.history.append(epoch)
    state.loss.zero_()
    state.batches = 0
    if best_epoch(state.history) == epoch.number:
        state.best.copy_(state.averaged)


def _require_finite(
    epoch: Epoch, state: TrainingState, settings: Settings, run: TrainingRun
) -> None:
    if math.isfinite(epoch.train_loss + (epoch.validation_loss or 0) + state.weights.sum().item()):
        return
    run.abandon_phase()
    raise InputError(
        f"training diverged: the loss is not finite in epoch {epoch.number}. The inputs are "
        f"finite, so the steps were too large; lower `lr` (now {settings.lr:g})"
    )
