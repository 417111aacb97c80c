import os

import pytest
import torch
from emulator import emulated

from cwt_ext.backends import autotune, native, selection
from cwt_ext.backends.native import cuda
from cwt_ext.ops import shortcut


def pytest_itemcollected(item):
    """Marks what runs on a real GPU, for gpu_check.py to select."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "gpu" in item.fixturenames or parameters.get("place") == "hardware":
        item.add_marker("hardware")


@pytest.fixture
def emulated_gpu():
    with emulated() as gpu:
        yield gpu


@pytest.fixture
def gpu():
    device = torch.device("cuda")
    if reason := cuda.unavailable(device):
        # Were kernels that do not load to be skipped, they would seem to pass.
        present = torch.cuda.is_available() and os.environ.get("CWT_CUDA") == "1"
        (pytest.fail if present else pytest.skip)(reason)
    yield cuda.indexed(device)
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # After a fault every CUDA call fails. pytest-xdist replaces a worker that exits.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise


@pytest.fixture(params=["emulated", "hardware"] if torch.cuda.is_available() else ["emulated"])
def place(request):
    """The device for the CUDA kernels' tensors: the CPU under emulation, and a GPU if present."""
    if request.param == "hardware":
        return request.getfixturevalue("gpu")
    request.getfixturevalue("emulated_gpu")
    return torch.device("cpu")


@pytest.fixture
def undecided(monkeypatch):
    """`auto` starts afresh, and takes the CPU for a GPU."""
    for name, empty in {"_decisions": {}, "_faults": {}, "_passed": set()}.items():
        monkeypatch.setattr(autotune, name, empty)
    monkeypatch.setattr(selection, "_is_tuned", lambda device: True)
    monkeypatch.setattr(native, "_fixed_kernels", lambda device: None)
    monkeypatch.setattr(shortcut, "run", lambda *_: None)
