"""The Clockwork Triggered LSTM for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cwt_ext._after_import import import_after
from cwt_ext._pickle_names import register_moved_modules

if TYPE_CHECKING:
    from cwt_ext.nn import (
        CWTLSTM,
        GRU,
        LSTM,
        RNN,
        ClockworkRNN,
        State,
        TemporalPatternAttention,
        accelerate,
        freeze,
    )
    from cwt_ext.onnx import export_onnx

__version__ = "0.2.0"
__all__ = [
    "CWTLSTM",
    "GRU",
    "LSTM",
    "RNN",
    "ClockworkRNN",
    "State",
    "TemporalPatternAttention",
    "accelerate",
    "export_onnx",
    "freeze",
]


# Names load on first use, so that commands which need no torch start without it.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "onnx" if name == "export_onnx" else "nn"
    return getattr(import_module(f"{__name__}.{home}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_moved_modules()
# `torch.export.load` needs the operators and the state's type, though no name here was used.
import_after("torch", "cwt_ext.nn.state")
