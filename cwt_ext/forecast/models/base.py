"""What the forecaster asks of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cwt_ext.forecast.data.windows import WindowLayout, Windows
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.loop import Epoch, EpochCallback
from cwt_ext.forecast.training.run import TrainingRun


@dataclass(frozen=True)
class Task:
    """What a model may learn from: origins, in time order within each series."""

    windows: Windows
    train: Tensor
    validation: Tensor
    progress: EpochCallback | None = None
    run: TrainingRun | None = None


class Model(ABC):
    """Maps windows to forecasts, all in scaled units. The forecaster does everything else."""

    defaults: ClassVar[dict[str, Any]] = {}  # the settings whose default differs for this model

    def __init__(self, settings: Settings, layout: WindowLayout) -> None:
        super().__init__()
        self.settings = settings
        self.layout = layout
        self.history: list[Epoch] = []  # saved with `choices`, and set again before `restore`

    @property
    def choices(self) -> dict[str, Any]:
        """What `fit` chose on validation rows, as plain JSON that is shown and saved."""
        return {}

    @abstractmethod
    def fit(self, task: Task) -> None:
        """Learn from `task.train`, and make every choice on `task.validation`."""

    @abstractmethod
    def update(self, task: Task) -> None:
        """Learn from `task.train`, now every row, keeping the choices. There is no validation."""

    @abstractmethod
    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        """(origins, steps, targets) for one chunk of origins, on the windows' device."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that was learnt. Anything else that must be saved can be bytes in a uint8 tensor."""

    @abstractmethod
    def restore(self, tensors: dict[str, Tensor], choices: dict[str, Any]) -> None:
        """Take back what `tensors` and `choices` gave, and raise if it does not suit the layout."""

    @torch.no_grad()
    def predict(self, windows: Windows, origins: Tensor) -> Tensor:
        """`forecast` for any number of origins."""
        return torch.cat([self.forecast(windows, chunk) for chunk in windows.chunks(origins)])


class TorchModel(Model, nn.Module):
    """A model that is a module: all that it learns is in its state dict."""

    def forecast(self, windows: Windows, origins: Tensor) -> Tensor:
        return self(windows, origins)

    @torch.no_grad()
    def predict(self, windows: Windows, origins: Tensor) -> Tensor:
        return self(windows, origins)  # each part takes as many origins at a time as suits it

    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict()


class Precomputed:
    """A forecast made once for all the origins that a fit will ask about."""

    def __init__(self, windows: Windows, origins: Tensor, forecast: Tensor) -> None:
        self.forecast = forecast
        self.position = origins.new_zeros(len(windows.inputs))
        self.position[origins] = torch.arange(len(origins), device=origins.device)

    def __call__(self, origins: Tensor) -> Tensor:
        return self.forecast[self.position[origins]]
