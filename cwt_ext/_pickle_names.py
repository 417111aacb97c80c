"""The names under which release 0.1.0 pickled its classes, and where each of them is now."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "cwt_ext.attention.TemporalPatternAttention": "cwt_ext.nn.TemporalPatternAttention",
    "cwt_ext.backends.design.Design": "cwt_ext.backends.types.LayerConfig",
    "cwt_ext.clock.State": "cwt_ext.nn.State",
    "cwt_ext.layers.CWTLSTM": "cwt_ext.nn.CWTLSTM",
    "cwt_ext.layers.ClockworkRNN": "cwt_ext.nn.ClockworkRNN",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home, _, new_name = _MOVED.get(f"{self.__name__}.{name}", "").rpartition(".")
        if not home:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(home), new_name)


def register_moved_modules() -> None:
    for old in _MOVED:
        module = old.rpartition(".")[0]
        sys.modules[module] = _MovedModule(module)
