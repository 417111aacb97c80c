"""A small `cwt fit`, ways to interrupt it, and what it leaves behind."""

import contextlib
import itertools
import json
from unittest import mock

import safetensors.torch
from forecast_cases import plant

from cwt_ext.forecast.training import loop

OUTPUTS = ["backtest.csv", "metrics.json", "model.json", "report.html"]
SETTINGS = "--target y --window 12 --hidden 6 --members 2 --device cpu"


def write_plant(folder, **options):
    plant(**options).to_csv(folder / "plant.csv")
    return folder / "plant.csv"


def fit_command(file, out, options):
    return ["fit", str(file), "--out", str(out), *SETTINGS.split(), *options.split()]


def status_of(command):
    from cwt_ext.cli import main  # a GPU machine may lack typer, and most of its tests need none

    try:
        main(command)
    except SystemExit as stop:
        return stop.code


@contextlib.contextmanager
def watching_steps(actions=None):
    """Yield the steps taken so far, and call `actions[n]` in the middle of the nth."""
    taken, numbers, step = [], itertools.count(1), loop._step

    def watched(*arguments):
        taken.append(next(numbers))
        (actions or {}).get(taken[-1], lambda: None)()
        step(*arguments)

    with mock.patch.object(loop, "_step", watched):
        yield taken


def weights(out):
    return safetensors.torch.load_file(
        out / json.loads((out / "model.json").read_text())["weights"]
    )


def assert_complete(out):
    """Every output, one file of weights, and nothing half-written or left over."""
    model = json.loads((out / "model.json").read_text())
    assert sorted(path.name for path in out.iterdir()) == [*OUTPUTS, model["weights"]]


def assert_identical(out, reference):
    """model.json names its weights by their hash, so equal text means equal bits."""
    assert_complete(out)
    for name in ("model.json", "metrics.json", "backtest.csv"):
        assert (out / name).read_text() == (reference / name).read_text(), name
