"""The default recipe around other cells, so that a comparison changes the cell alone."""

from typing import Any, ClassVar, cast

from torch import Tensor, nn

from cwt_ext.errors import InputError
from cwt_ext.forecast.models.network import LastState, closing_clock
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.nn import CWTLSTM, ClockworkRNN, TemporalPatternAttention


class LastOutput(nn.Module):
    """An encoder that ends with a Clockwork RNN's last state."""

    def __init__(self, layer: ClockworkRNN, window: int) -> None:
        super().__init__()
        self.layer = layer
        self.width = layer.hidden_size
        self.clock = closing_clock(layer.periods, window)

    def forward(self, past: Tensor) -> Tensor:
        return self.layer(past, clock=self.clock)[1][-1]


class Attended(nn.Module):
    """An encoder that sums up all of a layer's states by temporal pattern attention."""

    def __init__(self, layer: CWTLSTM, window: int) -> None:
        super().__init__()
        if window < 2:
            raise InputError("attention needs a window of at least 2 rows")
        self.layer = layer
        self.width = layer.hidden_size
        self.clock = closing_clock(layer.periods, window)
        units = layer.hidden_size * (2 if layer.bidirectional else 1)
        self.attention = TemporalPatternAttention(units, window, output_size=self.width)

    def forward(self, past: Tensor) -> Tensor:
        return self.attention(self.layer(past, clock=self.clock)[0])


class Lstm(Recurrent):
    """With a single period of 1, our layer computes what `nn.LSTM` does."""

    def encoder(self) -> nn.Module:
        layer = CWTLSTM(self.inputs, self.settings.hidden, periods=(1,))
        return LastState(layer, self.layout.window)


class Clockwork(Recurrent):
    """The Clockwork RNN of Koutník et al."""

    defaults: ClassVar[dict[str, Any]] = {"periods": (1, 2, 4, 8)}

    def encoder(self) -> nn.Module:
        settings = self.settings
        layer = ClockworkRNN(self.inputs, settings.hidden, periods=settings.periods)
        return LastOutput(layer, self.layout.window)


class AttentiveBiLstm(Recurrent):
    """TPA-BiLSTM. Both directions stay inside the window, so neither sees past the origin."""

    def encoder(self) -> nn.Module:
        channels, hidden = self.inputs, self.settings.hidden
        layer = CWTLSTM(channels, hidden, bidirectional=True, periods=(1,))
        return Attended(layer, self.layout.window)


class AttentiveCwtLstm(Recurrent):
    """Temporal pattern attention over a CWTLSTM."""

    def encoder(self) -> nn.Module:
        return Attended(cast(LastState, super().encoder()).layer, self.layout.window)
