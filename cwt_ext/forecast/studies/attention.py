"""The attention weights of a fitted `tpa-bilstm` or `tpa-cwtlstm`."""

from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.data.dataset import Dataset
from cwt_ext.forecast.forecaster import Forecaster
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.nn import TemporalPatternAttention
from cwt_ext.tables import Source, as_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def attention_weights(
    forecaster: Forecaster, table: Source, *, last: int = 500, member: int = 0
) -> pd.DataFrame:
    """One network's weight, 0 to 1, on each hidden unit's history, at the table's `last` origins.

    There is a column for each unit. In a bidirectional layer the forward units come first.
    """
    schema, model = forecaster.fitted.schema, forecaster.fitted.model
    modules = model.network.modules() if isinstance(model, Recurrent) else ()
    members = [module for module in modules if isinstance(module, TemporalPatternAttention)]
    if not isinstance(model, Recurrent) or not members:
        name = forecaster.settings.model
        raise InputError(f"the model {name} has no attention; tpa-bilstm and tpa-cwtlstm have")
    if not model.history:
        raise InputError("the table was too short to train the networks, so they have no attention")
    if not 0 <= member < len(members):
        raise InputError(f"member must be from 0 to {len(members) - 1}, not {member}")
    if last < 1:
        raise InputError(f"last must be 1 or more, not {last}")
    tidy = as_table(table, like=schema.reading)
    data = Dataset(tidy, schema, forecaster.settings.torch_device)
    origins = data.estimable()
    origins = origins[origins + schema.horizon < data.stop[origins]][-last:]
    if not len(origins):
        needed = schema.window + schema.horizon
        raise InputError(f"attention is read from {needed} rows or more; the table has too few")

    weights: list[Tensor] = []
    attention = members[member]
    hook = attention.register_forward_pre_hook(
        lambda _, inputs: weights.append(attention.attention_weights(*inputs))
    )
    with hook, torch.no_grad():  # `predict` would skip networks that have no share in the blend
        for chunk in data.windows.chunks(data.tensor(origins)):
            linear = model.linear(data.windows, chunk) if model.linear else None
            model.corrections(data.windows, chunk, linear)
    index = data.times[origins].rename("origin")
    if tidy.series is not None:
        series = pd.Index(list(tidy.spans), name="series")[data.series[origins]]
        index = pd.MultiIndex.from_arrays([series, index])
    return pd.DataFrame(torch.cat(weights).float().cpu().numpy(), index).add_prefix("unit_")


def plot_attention(weights: pd.DataFrame) -> "Figure":
    """A heat map of what `attention_weights` gave; `savefig` writes it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(weights.to_numpy().T, aspect="auto", interpolation="nearest")
    origins = weights.index.get_level_values("origin")
    ticks = range(0, len(origins), 1 + len(origins) // 5)
    axes.set_xticks(ticks, [str(origins[tick])[:16] for tick in ticks])
    axes.set(xlabel="origin", ylabel="hidden unit")
    figure.colorbar(image, label="attention weight")
    return figure
