"""The processes of one job, as `torchrun` starts them. A lone process is a job of one rank."""

import itertools
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cwt_ext.errors import InputError

T = TypeVar("T")
Job = TypeVar("Job")

# A process that dies closes its sockets, which the others see at once. These limits are for a
# machine that falls silent: one for a training step, one for another rank's work of any length.
_STEP_TIMEOUT = timedelta(minutes=10)
_WORK_TIMEOUT = timedelta(hours=24)


class Ranks:
    """One rank alone. In a job of several, all must call the same methods in the same order."""

    rank = 0
    size = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def part(self, items: Tensor) -> Tensor:
        """This rank's part of `items`, which is empty if there are too few to go round."""
        return items

    def all_reduce(self, values: Tensor) -> Tensor:
        """Replace `values` with their sum over the ranks. On a GPU the host does not wait."""
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        """The largest of each value over the ranks. It passes between hosts, so no GPU waits."""
        return list(values)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return [value]

    def barrier(self) -> None:
        """Wait for every rank, however long its work takes."""
        self.all_gather(None)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank zero does the work. All wait, and get its result or the user's error."""
        return work()

    def first_does(self, work: Callable[[], T]) -> T:
        """`on_rank_zero`, under the name that the manual of 0.1 gave it."""
        return self.on_rank_zero(work)

    def share(self, work: Callable[[Job], T], jobs: Sequence[Job]) -> list[T]:
        """Each job is done once, by whichever rank is free. All get every result, in order."""
        return [work(job) for job in jobs]


class _SeveralRanks(Ranks):
    def __init__(self, store: dist.Store, on_gpu: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._store = store
        self._rounds = itertools.count()
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        self._steps = dist.new_group(backend=backend, timeout=_STEP_TIMEOUT)
        self._work = dist.new_group(backend="gloo", timeout=_WORK_TIMEOUT)

    def part(self, items: Tensor) -> Tensor:
        return items.tensor_split(self.size)[self.rank]

    def all_reduce(self, values: Tensor) -> Tensor:
        with _in_contact():
            dist.all_reduce(values, group=self._steps)
        return values

    def all_reduce_max(self, *values: float) -> list[float]:
        shared = torch.tensor(values, dtype=torch.float64, device="cpu")
        with _in_contact():
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._steps)
        return shared.tolist()

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with _in_contact():
            dist.all_gather_object(values, value, group=self._work)
        return values

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        with _in_contact():
            dist.broadcast_object_list(outcome, src=0, group=self._work)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def share(self, work: Callable[[Job], T], jobs: Sequence[Job]) -> list[T]:
        counter = f"jobs/{next(self._rounds)}"

        def take() -> int:
            with _in_contact():
                return self._store.add(counter, 1) - 1

        results = {}
        while (number := take()) < len(jobs):
            results[number] = work(jobs[number])
        for others in self.all_gather(results):
            results |= others
        return [results[number] for number in range(len(jobs))]

    def leave(self) -> None:
        dist.destroy_process_group(self._steps)
        dist.destroy_process_group(self._work)
        del self._steps, self._work  # their threads must end before the interpreter does


def launched_rank() -> tuple[int, int]:
    """This process's rank and the number of ranks, as the launcher set them."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


@contextmanager
def joined(device: str = "auto") -> Iterator[Ranks]:
    """Join the other ranks, if there are any. With GPUs, this rank's own becomes `cuda`."""
    rank, size = launched_rank()
    if size == 1:
        yield Ranks()
        return
    on_gpu = _claim_gpu(device)
    is_ours = not dist.is_initialized()
    with _in_contact():
        store, _, _ = next(dist.rendezvous("env://", timeout=_STEP_TIMEOUT))
        store.set_timeout(_STEP_TIMEOUT)
        store = dist.PrefixStore(_name_this_attempt(store, rank, size), store)
        if is_ours:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        ranks = _SeveralRanks(store, on_gpu)
    finished = False
    try:
        yield ranks
        ranks.barrier()  # no rank reports success for a job that failed on another
        finished = True
    finally:
        if finished or not on_gpu:  # shutting NCCL down waits for ranks that may be gone
            ranks.leave()
            if is_ours:
                dist.destroy_process_group()


def _claim_gpu(device: str) -> bool:
    if not torch.cuda.is_available() or not device.startswith(("auto", "cuda")):
        return False
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    _, _, index = device.partition(":")
    if index and local_ranks > 1:
        raise InputError(f"each rank needs a GPU of its own; use `device='cuda'`, not {device}")
    if local_ranks > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"each rank needs a GPU of its own, and this node has {gpus} for {local_ranks} ranks; "
            "start fewer ranks on it, or use `device='cpu'`"
        )
    if not index:
        torch.cuda.set_device(local_rank)
    return True


def _name_this_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A prefix for keys that all ranks share and no earlier attempt used.

    torchrun's store outlives a restart, with the addresses of the dead ranks in it, and nodes
    count restarts differently. So each rank asks under a new name, and rank zero answers.
    """
    name = f"cwt/{secrets.token_hex(8)}"
    if rank:
        store.set(f"cwt/asking/{rank}", name)
        name = store.get(f"{name}/answer").decode()
        store.add(f"{name}/answered", 1)
        return name
    deadline = time.monotonic() + _STEP_TIMEOUT.total_seconds()
    while store.add(f"{name}/answered", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not every rank started")
        for other in range(1, size):
            store.set(f"{store.get(f'cwt/asking/{other}').decode()}/answer", name)
        time.sleep(0.02)
    return name


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConnectionError(f"another rank has stopped or cannot be reached ({cause})") from error
