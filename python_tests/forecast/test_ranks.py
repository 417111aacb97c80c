"""`cwt` on several ranks, over loopback. Starting them is slow, so each job checks much."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from interrupted_fits import (
    assert_complete,
    assert_identical,
    fit_command,
    status_of,
    weights,
    write_plant,
)

from cwt_ext.forecast import InputError
from cwt_ext.forecast.training import loop
from cwt_ext.forecast.training.ranks import joined

pytestmark = pytest.mark.slow

LOOPBACK = "127.0.0.1"
INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": INTERFACE,
    "NCCL_SOCKET_IFNAME": INTERFACE,
    "OMP_NUM_THREADS": "1",
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
}
PROGRAMS = Path(__file__).with_name("rank_programs.py")
TIMEOUT = 600
# Batches of 17 divide among neither 2 nor 3 ranks, and these rows leave a last batch of one.
ROWS, OPTIONS = 650, "--batch-size 17 --epochs 20 --patience 1 --lr 0.02"
STUDIES = {"compare": "--models cwtlstm,lstm,persistence", "sweep": "--batch-sizes 16,32"}


def study_command(name, file, out):
    return [name, *fit_command(file, out, f"{STUDIES[name]} --seeds 2 --epochs 1")[1:]]


@contextmanager
def started(command, **variables):
    process = subprocess.Popen(
        list(map(str, command)),
        env=ENVIRONMENT | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        process.terminate()  # torchrun passes this on, and kills ranks that do not obey
        try:
            process.communicate(timeout=90)
        finally:
            process.kill()


def torchrun(ranks, *arguments):
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    place = [f"--master-addr={LOOPBACK}", f"--master-port={port}", f"--local-addr={LOOPBACK}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    with started([*launcher, *place, *arguments]) as process:
        output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, output
    return output


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    file, sizes, totals = write_plant(folder, rows=ROWS), set(), loop._totals
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "_totals", lambda *a: sizes.add(len(a[-1])) or totals(*a))
        assert status_of(fit_command(file, folder / "run", OPTIONS)) == 0
    assert 1 in sizes, "some rank should be left without a window"
    assert 2 < len(history(folder / "run")) < 20, "training should stop early"
    return SimpleNamespace(file=file, out=folder / "run")


@pytest.fixture(scope="module")
def pair(alone, tmp_path_factory):
    """Two ranks with no torchrun, which would end the survivor itself and hide a hang."""
    folder = tmp_path_factory.mktemp("pair")
    fit = fit_command(alone.file, folder / "run", OPTIONS)
    commands = [fit, fit, *(study_command(name, alone.file, folder / name) for name in STUDIES)]
    program = [sys.executable, PROGRAMS, "several_things", folder, *map(json.dumps, commands)]
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    place = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": store.port, "WORLD_SIZE": 2}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(program, RANK=rank, TORCHELASTIC_USE_AGENT_STORE=True, **place)
            )
            for rank in range(2)
        ]
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    assert len(list(folder.glob("rank-*.json"))) == 2, "\n".join(outputs)
    return SimpleNamespace(
        folder=folder,
        outputs=outputs,
        statuses=[process.returncode for process in processes],
        seen=[json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)],
    )


def history(out):
    return pd.DataFrame(json.loads((out / "metrics.json").read_text())["history"])


def assert_same_up_to_rounding(out, reference):
    assert_complete(out)
    pd.testing.assert_frame_equal(history(out), history(reference), rtol=1e-4)
    torch.testing.assert_close(weights(out), weights(reference), rtol=1e-3, atol=1e-3)
    backtests = (pd.read_csv(folder / "backtest.csv") for folder in (out, reference))
    pd.testing.assert_frame_equal(*backtests, rtol=1e-4)


def test_three_ranks_under_torchrun_give_the_model_of_one(alone, tmp_path):
    output = torchrun(3, "--no-python", "cwt", *fit_command(alone.file, tmp_path, OPTIONS))
    assert_same_up_to_rounding(tmp_path, alone.out)
    assert output.count("Saved the model") == output.count("Training: epoch 1/") == 1


def test_two_ranks_give_the_model_of_one(alone, pair):
    assert_same_up_to_rounding(pair.folder / "run", alone.out)
    assert pair.seen[0]["forecast"] == pair.seen[1]["forecast"]


def test_all_ranks_refuse_together(pair):
    for seen, output in zip(pair.seen, pair.outputs, strict=True):
        assert seen["statuses"] == [0, 1, 0, 0]
        assert "already holds model.json" in output
        assert seen["refusal"] == "unlike rank 0, rank 1 has other data"


def test_shared_jobs_are_each_done_once(pair):
    first, second = pair.seen
    assert first["squares"] == second["squares"] == [0, 1, 4, 9, 16, 25, 36]
    assert sorted(first["done_here"] + second["done_here"]) == list(range(7))


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_on_two_ranks_gives_the_results_of_one(alone, pair, tmp_path, name):
    assert status_of(study_command(name, alone.file, tmp_path)) == 0
    shared, expected = (
        pd.read_csv(out / f"{name}.csv").drop(columns=["seconds", "cpu_seconds"])
        for out in (pair.folder / name, tmp_path)
    )
    pd.testing.assert_frame_equal(shared, expected, rtol=1e-4)
    announced = re.findall(rf"\[(\d)/{len(expected)}\]", "".join(pair.outputs))
    assert sorted(map(int, announced)) == list(range(1, len(expected) + 1))
    assert (pair.folder / name / f"{name}.html").exists()


def test_when_a_rank_dies_the_other_ends_with_an_error(pair):
    assert pair.statuses == [1, -signal.SIGKILL]
    assert "error: another rank has stopped" in pair.outputs[0]
    assert "Traceback" not in pair.outputs[0]


def test_torchrun_restarts_from_the_checkpoint(alone, pair, tmp_path):
    command = fit_command(alone.file, tmp_path, OPTIONS)
    output = torchrun(2, "--max-restarts=2", PROGRAMS, "unlucky", *command)
    assert_identical(tmp_path, pair.folder / "run")
    resumed = re.findall(r"Resuming from .* after (.*)\.", output)
    assert resumed == ["epoch 1", "batch 1 of epoch 2"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_model_of_one(alone, tmp_path):
    options = "--batch-size 17 --epochs 2 --device cuda"
    assert status_of(fit_command(alone.file, tmp_path / "one", options)) == 0
    torchrun(2, "-m", "cwt_ext.cli", *fit_command(alone.file, tmp_path / "two", options))
    assert_same_up_to_rounding(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(
    ("device", "gpus", "advice"), [("auto", 1, "has 1 for 2 ranks"), ("cuda:0", 2, "not cuda:0")]
)
def test_ranks_may_not_share_a_gpu(monkeypatch, device, gpus, advice):
    job = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": LOOPBACK}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(InputError, match=advice), joined(device):
        pass
