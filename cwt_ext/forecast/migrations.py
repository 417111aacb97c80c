"""Saved models of earlier formats, brought up to the present one as they are read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Description = dict[str, Any]
Tensors = dict[str, Tensor]

_RENAMED = {
    "calibration.usual_restlessness": "calibration.usual_volatility",
    "model.trust": "model.blend_weights",
    "model.network.swing": "model.network.window_std",
    "model.network.jitter": "model.network.change_std",
}
_FEATURES = {
    "own_window": {
        "recent changes": "recent",
        "changes": "recent older",
        "changes, calendar": "recent older calendar",
        "changes, calendar, level": "recent older calendar level",
    },
    "all_columns": {
        "recent changes": "recent known",
        "recent changes, levels": "recent known calendar level",
        "changes": "recent older known",
        "changes, levels": "recent older known calendar level",
    },
}


def migrate(description: Description, tensors: Tensors) -> None:
    """Change both in place. Each step takes a model to the next format."""
    for step in _STEPS[description["format"] - 1 :]:
        step(description, tensors)


def _from_1(description: Description, tensors: Tensors) -> None:
    _profiles_from_extremes(description["schema"], tensors)
    description["trained"] = description["seen"]
    if {"model.tolerance", "model.linear.tolerance"} & tensors.keys():
        _without_structural_forecast(description, tensors)
    tensors["calibration.rate"] = torch.zeros(())  # its intervals adapt only after an update
    tensors["calibration.short_history"] = torch.ones(len(description["schema"]["targets"]))
    for old, new in _RENAMED.items():
        if old in tensors:
            tensors[new] = tensors.pop(old)


def _without_structural_forecast(description: Description, tensors: Tensors) -> None:
    """Format 1's linear path is today's with no share for the structural forecast."""
    is_whole = description["settings"]["model"] == "linear"
    prefix = "model." if is_whole else "model.linear."
    choices = description["choices"] if is_whole else description["choices"]["linear"]
    tensors[f"{prefix}structural.candidates"] = torch.zeros(0, 8)
    tensors[f"{prefix}structural.log_weights"] = torch.zeros(0)
    for chain in ("main", "fallback"):
        targets = len(description["schema"]["targets"])
        tensors[f"{prefix}{chain}.structural_share"] = torch.zeros(targets)
        for stage, choice in choices.get(chain, {}).items():
            choice["features"] = _FEATURES[stage][choice["features"]].split()


def _profiles_from_extremes(schema: Description, tensors: Tensors) -> None:
    """Format 1 kept the extremes of training windows for some models, and for others nothing.

    Neither tells how long a live sensor stands still, so none counts as frozen until an update.
    """
    names = [name for name in tensors if ".experience." in name]
    extremes = {name.rpartition(".")[2]: tensors.pop(name).T.tolist() for name in names}
    for column in schema["targets"] + schema["past"] + schema["known"]:
        del column["stops_at_zero"]
    channel = 0
    own = schema["targets"] if schema["horizon"] else []
    for column in own + schema["past"] + schema["known"]:
        jump, span, low, high = 8.0, 12.0, -5.0, 5.0  # in standard deviations
        if extremes:
            jump, span = extremes["reach"][channel][:2]
            low, high = extremes["levels"][channel]
            low, high = low - span / 2, high + span / 2
        channel += len(column["categories"]) or 1
        if not column["categories"]:
            column["profile"] = {
                **{"low": low, "high": high, "jump": jump, "span": span, "drift": 0.0},
                "spreads": [min(math.sqrt(2), jump / 4 * 2 ** (n / 2)) for n in range(16)],
                "pause": max(1, schema["max_gap"] * column["is_sparse"]),
                **{"longest_run": 2**31, "rests": [], "longest_rest": 2**31, "never_falls": False},
            }


def _from_2(description: Description, tensors: Tensors) -> None:
    """It discounted no outliers, and gave no weight to three earlier values of a known input."""
    tensors["calibration.memory"] = torch.tensor(2_048)
    for name in [name for name in tensors if name.endswith("structural.candidates")]:
        tensors[name.replace("candidates", "discounts_outliers")] = torch.tensor(False)
    name = "model.network.step_inputs.weight"
    if name in tensors and description["settings"]["linear"]:
        known = sum(len(column["categories"]) or 1 for column in description["schema"]["known"])
        tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 3 * known))


def _from_3(description: Description, tensors: Tensors) -> None:
    """Its structural forecast knew no moving days, and each candidate stood for itself alone."""
    description["schema"]["moving_days"] = False
    for name in [name for name in tensors if name.endswith("structural.log_weights")]:
        tensors[name.replace("log_weights", "log_counts")] = torch.zeros_like(tensors[name])


_STEPS: list[Callable[[Description, Tensors], None]] = [_from_1, _from_2, _from_3]
FORMAT = len(_STEPS) + 1
