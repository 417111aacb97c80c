"""The clockwork layer inside Lightning and transformers."""

import io

import pytest
import torch

from cwt_ext import CWTLSTM, LSTM, State


def test_lightning_maps_over_a_state_and_keeps_its_clock_and_history():
    from lightning_utilities import apply_to_collection

    layer = CWTLSTM(3, 7)
    state = layer(torch.randn(3, 2, 3))[1]
    doubled = apply_to_collection({"state": state}, torch.Tensor, torch.Tensor.double)["state"]
    assert (type(doubled), doubled.clock) == (State, 3)
    assert (torch.stack(doubled).dtype, torch.stack(state).dtype) == (torch.float64, torch.float32)
    doubled[1].sum().backward()
    assert layer.weight_hh_l0.grad.any()
    with pytest.raises(AttributeError, match="make a new one"):
        state.h = doubled.h


@pytest.mark.slow
@pytest.mark.parametrize("own_value", [None, 0.5])
def test_from_pretrained_initialises_a_new_layer_and_keeps_a_saved_one(tmp_path, own_value):
    from transformers import PreTrainedConfig, PreTrainedModel

    class Body(PreTrainedModel):
        config_class = PreTrainedConfig

        def __init__(self, config, names):
            super().__init__(config)
            for name in names:
                self.add_module(name, CWTLSTM(50, 100))
            self.post_init()

        def _init_weights(self, module):
            if own_value and isinstance(module, CWTLSTM):
                torch.nn.init.constant_(module.bias_hh_l0, own_value)

    saved = Body(PreTrainedConfig(), ["old"])
    saved.save_pretrained(tmp_path)
    loaded = Body.from_pretrained(tmp_path, ["old", "new"])
    torch.testing.assert_close(loaded.old.state_dict(), saved.old.state_dict(), rtol=0, atol=0)
    for name, weight in loaded.new.named_parameters():
        if own_value and name == "bias_hh_l0":
            assert (weight == own_value).all()
        else:
            assert weight.abs().max() <= 0.1 and weight.std() > 0.05


def test_a_whole_layer_loads_with_weights_only():
    layer, x = CWTLSTM(3, 7, periods=(1, 3), align="end"), torch.randn(4, 2, 3)
    torch.save(layer, saved := io.BytesIO())
    with torch.serialization.safe_globals([CWTLSTM]):
        loaded = torch.load(io.BytesIO(saved.getvalue()))
    assert torch.equal(loaded(x)[0], layer(x)[0])


@pytest.mark.parametrize(
    "other",
    [
        lambda: CWTLSTM(3, 6, periods=(1, 4)),
        lambda: CWTLSTM(3, 6, periods=(1, 2), group_sizes=(4, 2)),
        lambda: LSTM(3, 6),
    ],
)
def test_a_state_dict_is_refused_by_other_periods(other):
    torch.save(
        torch.nn.Sequential(CWTLSTM(3, 6, periods=(1, 2))).state_dict(), saved := io.BytesIO()
    )
    weights, model = torch.load(io.BytesIO(saved.getvalue())), torch.nn.Sequential(other())
    before = model[0].weight_hh_l0.clone()
    with pytest.raises(RuntimeError, match=r"saved with periods=\(1, 2\)"):
        model.load_state_dict(weights, strict=False)
    assert torch.equal(model[0].weight_hh_l0, before)
    model.load_state_dict(dict(weights))
    assert torch.equal(model[0].weight_hh_l0, weights["0.weight_hh_l0"])


def test_a_state_dict_is_taken_where_each_unit_keeps_its_period():
    saved, layer = CWTLSTM(3, 6, periods=(1, 1)), LSTM(3, 6)
    layer.load_state_dict(saved.state_dict())
    assert torch.equal(layer.weight_hh_l0, saved.weight_hh_l0)
