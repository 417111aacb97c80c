import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_helpers import assert_same, with_gradients
from torch.utils.data import DataLoader

from cwt_ext import CWTLSTM


def test_one_layer_serves_several_python_threads(build, randn):
    layer = build(hidden_size=24)
    inputs = [randn(6 + index, 1 + index % 5, 3) for index in range(16)]

    def evaluate(x):
        return with_gradients(layer(x), *layer.parameters())

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(evaluate, inputs)), [evaluate(x) for x in inputs])


@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_worker_after_the_parent_has_used_its_threads():
    layer, inputs = CWTLSTM(16, 64, backend="native"), torch.randn(2, 32, 96, 16)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = [layer(x)[0] for x in inputs]
        loader = DataLoader(
            inputs,
            batch_size=None,
            collate_fn=lambda x: layer(x)[0].detach(),
            num_workers=1,
            multiprocessing_context="fork",
        )
        torch.testing.assert_close(list(loader), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_set_num_threads_is_obeyed():
    script = """
import os, torch
from cwt_ext import CWTLSTM
torch.set_num_threads(1)
layer, x = CWTLSTM(32, 128, backend="native"), torch.randn(48, 192, 32)
before = len(os.listdir("/proc/self/task"))
layer(x)[0].sum().backward()
print(len(os.listdir("/proc/self/task")) - before)
torch.set_num_threads(3)
before = len(os.listdir("/proc/self/task"))
with torch.no_grad():
    layer(x)
print(len(os.listdir("/proc/self/task")) - before)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "8", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert printed.split() == [b"0", b"2"]
