"""The models, by name."""

from cwt_ext.errors import InputError
from cwt_ext.forecast.models.base import Model, Task
from cwt_ext.forecast.models.cells import AttentiveBiLstm, AttentiveCwtLstm, Clockwork, Lstm
from cwt_ext.forecast.models.linear import Linear
from cwt_ext.forecast.models.naive import Persistence, SeasonalNaive
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.forecast.models.regression import BoostedTrees, Ridge, SupportVectors
from cwt_ext.forecast.models.varmax import Varmax

__all__ = ["MODELS", "Model", "Task", "model_class"]

MODELS: dict[str, type[Model]] = {
    "cwtlstm": Recurrent,
    "lstm": Lstm,
    "cwrnn": Clockwork,
    "tpa-bilstm": AttentiveBiLstm,
    "tpa-cwtlstm": AttentiveCwtLstm,
    "varmax": Varmax,
    "svr": SupportVectors,
    "xgboost": BoostedTrees,
    "ridge": Ridge,
    "linear": Linear,
    "persistence": Persistence,
    "seasonal": SeasonalNaive,
}


def model_class(name: str) -> type[Model]:
    if name not in MODELS:
        raise InputError(f"there is no model {name!r}; choose from {', '.join(MODELS)}")
    return MODELS[name]
