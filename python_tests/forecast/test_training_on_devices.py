"""Training on each device there is. The meta device, which holds no data, stands in for a GPU."""

import signal
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from forecast_cases import plant, rmse, small
from interrupted_fits import watching_steps
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cwt_ext import CWTLSTM
from cwt_ext.forecast import Forecaster, InputError, Settings, training_run
from cwt_ext.forecast.data.windows import Windows
from cwt_ext.forecast.models.recurrent import Recurrent
from cwt_ext.forecast.training import loop
from cwt_ext.forecast.training.run import TrainingRun

NETWORKS = ["cwtlstm", "lstm", "cwrnn", "tpa-bilstm", "tpa-cwtlstm"]


class EnoughSteps(Exception):
    pass


def training_arguments(monkeypatch, model, device, precision):
    """Fit on `device`, and return the arguments with which the model would have trained."""

    def intercept(*arguments):
        raise EnoughSteps(arguments)

    with monkeypatch.context() as patch, pytest.raises(EnoughSteps) as intercepted:
        patch.setattr("cwt_ext.forecast.models.recurrent.train", intercept)
        forecaster = small(horizon=3, model=model, device=str(device), precision=precision)
        forecaster.fit(plant(), "y", known="plan")
    return intercepted.value.args[0][:4]


class FiveSteps(TrainingRun):
    """Calls `after_first`, once whatever is made on first use has been, and stops after five."""

    def __init__(self, after_first=lambda: None):
        super().__init__()
        self.after_first = after_first

    def after_step(self, state):
        super().after_step(state)
        if state.step == 1:
            self.after_first()
        if state.step == 5:
            raise EnoughSteps


class NothingFromTheHost(TorchFunctionMode):
    """A copy from the host's ordinary memory waits for a GPU as a read does."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        for value in tree_leaves((arguments, options)):
            assert not (isinstance(value, torch.Tensor) and value.is_cpu and value.dim()), function
        return function(*arguments, **options or {})


@pytest.mark.slow
@pytest.mark.parametrize("model", NETWORKS)
def test_a_step_moves_nothing_between_host_and_device(monkeypatch, model):
    objective, origins, _, settings = training_arguments(monkeypatch, model, "cpu", "float32")
    windows, linear = objective.windows, objective.linear
    objective.model.to("meta")
    linear.forecast, linear.position = linear.forecast.to("meta"), linear.position.to("meta")
    tables = ("inputs", "targets", "latest", "start", "earliest")
    objective.windows = replace(windows, **{n: getattr(windows, n).to("meta") for n in tables})
    with ExitStack() as stack, pytest.raises(EnoughSteps):
        run = FiveSteps(lambda: stack.enter_context(NothingFromTheHost()))
        loop.train(objective, origins.to("meta"), None, settings, None, run)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", NETWORKS)
def test_no_step_waits_for_the_gpu(monkeypatch, model, precision):
    objective, origins, _, settings = training_arguments(monkeypatch, model, "cuda", precision)
    run = FiveSteps(lambda: torch.cuda.set_sync_debug_mode("error"))
    try:
        with pytest.raises(EnoughSteps):
            loop.train(objective, origins, None, settings, None, run)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_windows_are_gathered_on_the_device_from_one_table(monkeypatch, device):
    tables, devices, gather = set(), set(), Windows.gather

    def watched(windows, origins):
        tables.add(windows.inputs.data_ptr())
        devices.update({windows.inputs.device, origins.device})
        return gather(windows, origins)

    monkeypatch.setattr(Windows, "gather", watched)
    small(device=str(device)).fit(plant(), "y")
    assert len(tables) == 1
    assert devices == {device}


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.slow
def test_mixed_precision_learns_as_well(device, model):
    def error(precision):
        bare = small(model=model, linear=False, lr=0.01, device=str(device), precision=precision)
        return rmse(bare.fit(plant(), "y", known="plan").backtest(plant()))

    exact, mixed = error("float32"), error("bfloat16")
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.05)


def test_mixed_precision_reaches_only_the_training_of_the_networks(monkeypatch, device):
    seen, forward, parts = set(), CWTLSTM.forward, Recurrent.corrections

    def watched_layer(layer, *arguments, **options):
        output, state = forward(layer, *arguments, **options)
        seen.add(("training" if layer.training else "forecasting", output.dtype))
        return output, state

    def watched_parts(*arguments):
        seen.add(("linear path", arguments[3].dtype))
        return parts(*arguments)

    monkeypatch.setattr(CWTLSTM, "forward", watched_layer)
    monkeypatch.setattr(Recurrent, "corrections", watched_parts)
    small(device=str(device), precision="bfloat16").fit(plant(), "y")
    assert dict(seen) == {
        "training": torch.bfloat16,
        "forecasting": torch.float32,
        "linear path": torch.float32,
    }
    assert len(seen) == 3
    with pytest.raises(InputError, match="precision must be"):
        Settings(precision="float16")


@pytest.mark.slow
def test_a_model_from_the_device_loads_on_a_cpu(device, tmp_path, monkeypatch):
    model = small(horizon=3, device=str(device)).fit(plant(), "y")
    expected = model.backtest(plant())["forecast"]
    model.save(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = Forecaster.load(tmp_path)
    assert all(tensor.is_cpu for tensor in loaded.fitted.model.tensors().values())
    assert list(loaded.backtest(plant())["forecast"]) == pytest.approx(list(expected), abs=1e-3)


@pytest.mark.slow
def test_a_checkpoint_from_the_device_resumes_on_a_cpu(device, tmp_path):
    with watching_steps() as all_steps:
        expected = small().fit(plant(), "y").backtest(plant())["forecast"]
    with (
        watching_steps({30: lambda: signal.raise_signal(signal.SIGTERM)}),
        pytest.raises(SystemExit),
        training_run(tmp_path / "checkpoint") as run,
    ):
        small(device=device.type + ":0").fit(plant(), "y", run=run)
    with watching_steps() as steps, training_run(tmp_path / "checkpoint") as run:
        resumed = small(device="cpu").fit(plant(), "y", run=run).backtest(plant())["forecast"]
    assert len(steps) == len(all_steps) - 30
    assert list(resumed) == pytest.approx(list(expected), abs=1e-2)
