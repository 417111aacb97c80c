import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from layer_helpers import VARIANTS, tensors
from torch import nn

from cwt_ext import CWTLSTM, TemporalPatternAttention, export_onnx

pytestmark = pytest.mark.slow


def load(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def assert_matches(arrays, expected):
    for array, tensor in zip(arrays, expected, strict=True):
        torch.testing.assert_close(torch.from_numpy(array), tensor.cpu(), atol=1e-5, rtol=1e-7)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("reset", {"batch_first": True}),
        ("reset-coprime", {"bidirectional": True, "bias": False}),
        ("hold", {"bidirectional": True}),
        ("tanh", {}),
        ("relu", {"num_layers": 2, "dropout": 0.5}),
    ],
)
def test_a_layer_runs_at_any_size_state_and_clock(variant, options, device, tmp_path):
    options = VARIANTS[variant] | options
    layer = options.pop("kind")(3, 7, device=device, **options)
    export_onnx(layer, tmp_path / "layer.onnx")
    assert layer.training
    layer.eval()
    session = load(tmp_path / "layer.onnx")
    assert [value.name for value in session.get_inputs()] == ["input"]
    assert session.get_outputs()[0].name == "output"

    for steps, batch in [(1, 1), (2, 5), (13, 3)]:
        x = torch.randn((batch, steps, 3) if layer.batch_first else (steps, batch, 3))
        assert_matches(session.run(None, {"input": x.numpy()})[:-1], tensors(layer(x.to(device))))
        for clock in range(7):
            h, c = torch.randn(2, len(layer.all_weights), batch, 7)
            feed = {"input": x.numpy(), "h0": h.numpy(), "clock": np.array(clock)}
            state = h.to(device)
            if isinstance(layer, CWTLSTM):
                feed["c0"], state = c.numpy(), (state, c.to(device))
            *arrays, clock_n = session.run(None, feed)
            assert_matches(arrays, tensors(layer(x.to(device), state, clock=clock)))
            assert clock_n == clock + steps


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = CWTLSTM(3, 8, batch_first=True, periods=(1, 2, 4))
        self.attention = TemporalPatternAttention(8, 3, output_size=2, batch_first=True)

    def forward(self, x):
        return self.attention(self.layer(x)[0][:, -3:])


class FromZeros(CWTLSTM):
    """A subclass with a forward of its own, which makes its initial state as many models do."""

    def __init__(self):
        super().__init__(3, 8, batch_first=True, periods=(1, 8))

    def forward(self, x):
        zeros = x.new_zeros(1, x.shape[0], 8)
        return super().forward(x, (zeros, zeros))[0]


@pytest.mark.parametrize(
    ("kind", "example_batch"), [(Regressor, 1), (Regressor, 4), (FromZeros, 2)]
)
def test_a_model_runs_at_other_sizes_than_its_example(kind, example_batch, tmp_path):
    model = kind()
    export_onnx(model, tmp_path / "model.onnx", torch.randn(example_batch, 8, 3))
    session = load(tmp_path / "model.onnx")
    for x in (torch.randn(1, 5, 3), torch.randn(6, 21, 3)):
        assert_matches(session.run(["output"], {"input": x.numpy()}), [model(x)])


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = CWTLSTM(3, 6, periods=(1, 3))

    def forward(self, x, state):
        return self.layer(x, state)


def test_a_model_streams_its_state(tmp_path):
    model, x = Stream(), torch.randn(7, 2, 3)
    with torch.no_grad():
        export_onnx(model, tmp_path / "stream.onnx", (x, model.layer(x)[1]))
    session = load(tmp_path / "stream.onnx")
    names = [value.name for value in session.get_inputs()]
    carried = [*np.zeros((2, 1, 2, 6), np.float32), np.array(0)]
    for step, expected in zip(x.split(1), model.layer(x)[0].split(1), strict=True):
        output, *carried = session.run(
            None, dict(zip(names, [step.numpy(), *carried], strict=True))
        )
        assert_matches([output], [expected])


def test_arguments_in_torch_s_order_are_refused(tmp_path):
    with pytest.raises(TypeError, match="path before the example"):
        export_onnx(Regressor(), torch.zeros(2, 5, 3), tmp_path / "model.onnx")


def test_a_model_needs_an_example(tmp_path):
    with pytest.raises(ValueError, match="example"):
        export_onnx(Regressor(), tmp_path / "model.onnx")
