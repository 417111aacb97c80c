"""Two ranks on loopback, each with half of a batch, against one process with all of it."""

import copy
import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cwt_ext import CWTLSTM

pytestmark = pytest.mark.slow

RANKS = 2
CASES = ["ddp", "ddp-accumulated", "ddp-autocast", "fsdp2", "fsdp2-mixed"]
BACKENDS = ["auto", "stock"]


class Model(nn.Module):
    """Its slowest group never fires, and it carries a mid-cycle state between two calls."""

    def __init__(self, backend):
        super().__init__()
        self.layer = CWTLSTM(3, 9, 2, batch_first=True, periods=(1, 2, 64), backend=backend)
        self.head = nn.Linear(9, 1)

    def forward(self, x):
        output, _ = self.layer(x[:, 3:], self.layer(x[:, :3])[1])
        return self.head(output).float().square().mean()


def problem(backend, device):
    torch.manual_seed(0)
    return Model(backend).to(device), torch.randn(8, 7, 3).to(device)


def parallel_gradients(case, model, x):
    if case.startswith("fsdp2"):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh(x.device.type, (RANKS,))
        policy = MixedPrecisionPolicy(torch.bfloat16 if case == "fsdp2-mixed" else None)
        fully_shard(model.layer, mesh=mesh, mp_policy=policy)
        fully_shard(model, mesh=mesh, mp_policy=policy)
        wrapped = model
    else:
        wrapped = DistributedDataParallel(model)

    for _ in range(2):  # DDP reports unused parameters on the second step
        model.zero_grad()
        parts = x.chunk(2 if case == "ddp-accumulated" else 1)
        for part in parts:
            with nullcontext() if part is parts[-1] else wrapped.no_sync():
                with torch.autocast(x.device.type, torch.bfloat16, case == "ddp-autocast"):
                    loss = wrapped(part) / len(parts)
                loss.backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return [(g.full_tensor() if case.startswith("fsdp2") else g).cpu() for g in grads]


def run_rank(rank, device_type, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    if device_type == "cuda":
        torch.cuda.set_device(rank)
    transport = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(transport, (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    results = {}
    for backend in BACKENDS:
        model, x = problem(backend, device_type)
        for case in CASES:
            own = x.chunk(RANKS)[rank]
            results[case, backend] = parallel_gradients(case, copy.deepcopy(model), own)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["cpu", "cuda"][: 1 + (torch.cuda.device_count() >= RANKS)])
def gradients_by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (request.param, folder), RANKS)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_one_process_on_the_global_batch(gradients_by_rank, case, name):
    model, x = problem("reference", "cpu")
    expected = torch.autograd.grad(model(x), model.parameters())
    tolerance = 3e-2 if case in ("ddp-autocast", "fsdp2-mixed") else 1e-5
    for results in gradients_by_rank:
        for actual, exact in zip(results[case, name], expected, strict=True):
            assert (actual - exact).abs().max() <= tolerance * exact.abs().max()
