import pytest
import torch
from emulator import emulated

from cwt_ext.backends.native import cuda


@pytest.fixture
def emulated_gpu():
    with emulated() as gpu:
        yield gpu


@pytest.fixture
def gpu():
    device = torch.device("cuda")
    if reason := cuda.unavailable(device):
        pytest.skip(reason)
    return device


@pytest.fixture(params=["emulated", "hardware"] if torch.cuda.is_available() else ["emulated"])
def place(request):
    """The device for the CUDA kernels' tensors: the CPU under emulation, and a GPU if present."""
    if request.param == "hardware":
        return request.getfixturevalue("gpu")
    request.getfixturevalue("emulated_gpu")
    return torch.device("cpu")
