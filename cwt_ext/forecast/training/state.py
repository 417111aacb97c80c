"""Where a training stands: what a checkpoint holds, and what every rank holds alike."""

from dataclasses import dataclass, field, fields

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Epoch:
    """One point of the loss curves."""

    number: int
    train_loss: float
    validation_loss: float | None


@dataclass
class TrainingState:
    """All that the rest of a training depends on.

    No generator's state is needed: the order of an epoch follows from the seed and its number.
    """

    # One entry per weight.
    weights: Tensor
    momentum: Tensor
    variance: Tensor
    averaged: Tensor
    best: Tensor
    # The epoch under way: its loss so far, and the batches done.
    loss: Tensor
    batches: int = 0
    step: int = 0
    history: list[Epoch] = field(default_factory=list)

    @classmethod
    def start(cls, network: nn.Module) -> "TrainingState":
        """Make the network's parameters views of `weights`."""
        weights = nn.utils.parameters_to_vector(network.parameters()).detach()
        nn.utils.vector_to_parameters(weights, network.parameters())
        zeros = torch.zeros_like(weights)
        loss = weights.new_zeros(())
        return cls(weights, zeros, zeros.clone(), weights.clone(), weights.clone(), loss)

    def continue_from(self, saved: "TrainingState") -> None:
        """Tensors are filled in place, so they keep their device and the network its views."""
        for name in (each.name for each in fields(self)):
            value = getattr(saved, name)
            if isinstance(value, Tensor):
                getattr(self, name).copy_(value)
            else:
                setattr(self, name, value)
