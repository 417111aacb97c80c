"""The CPU benchmark. Contenders take turns in short bursts, so that drift hits them alike."""

import time

import pytest
import torch
from contenders import checked_steps, contenders
from summary import record
from workloads import AUTOCAST, CORNERS, FROZEN, GRU, MAIN, RANDOM, RANDOM_FROZEN

TURNS = 3
BURST_SECONDS = 0.04
WARM_UP_SECONDS = 0.04
NAP_SECONDS = 0.01

CASES = [
    pytest.param(
        workload, contender, id=f"{workload.table}-{workload.mode}-{workload}-{contender}-{turn}"
    )
    for workload in (*MAIN, *GRU, *AUTOCAST, *FROZEN, *CORNERS, *RANDOM, *RANDOM_FROZEN)
    for turn in range(TURNS)
    for contender in contenders(workload)
]


@pytest.fixture(autouse=True)
def settings(workload):
    threads = torch.get_num_threads()
    torch.set_num_threads(workload.threads or threads)
    with torch.set_grad_enabled(workload.training):
        yield
    torch.set_num_threads(threads)


def wait_until_idle():
    """The threads of OpenMP and onnxruntime spin on after a call, slowing the next contender."""
    for _ in range(100):  # some OpenMP settings spin for ever
        used = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - used < NAP_SECONDS / 10:
            return


def seconds_once_warm(step):
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < WARM_UP_SECONDS:
        step()
        calls += 1
    return elapsed / calls


@pytest.mark.parametrize(("workload", "contender"), CASES)
def test_step(benchmark, workload, contender):
    step = checked_steps(workload)[contender]
    wait_until_idle()
    benchmark.pedantic(step, rounds=max(2, int(BURST_SECONDS / seconds_once_warm(step))))
    record(workload, contender, benchmark.stats.stats.data)
