"""The modules that users hold, and the state that they return."""

import torch  # noqa: F401  (first, since loading it loads this package's modules)

from cwt_ext.nn.acceleration import accelerate
from cwt_ext.nn.attention import TemporalPatternAttention
from cwt_ext.nn.clockwork import CWTLSTM, ClockworkRNN
from cwt_ext.nn.dense import GRU, LSTM, RNN
from cwt_ext.nn.freezing import freeze
from cwt_ext.nn.state import State

__all__ = [
    "CWTLSTM",
    "GRU",
    "LSTM",
    "RNN",
    "ClockworkRNN",
    "State",
    "TemporalPatternAttention",
    "accelerate",
    "freeze",
]
