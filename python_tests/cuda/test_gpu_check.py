"""The command that checks a GPU, and its benchmark, with other programs for their stages."""

import json
import sys
from importlib import import_module

import gpu_check
import pytest
import torch
from emulator import ROOT
from gpu_check import Stage


def python(code, seconds=30):
    return Stage(seconds, [sys.executable, "-c", code])


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0)

    def check(seconds=60, **stages):
        monkeypatch.setattr(gpu_check, "STAGES", {"build": python("")} | stages)
        passed = gpu_check.check([*stages], tmp_path, seconds)
        results = json.loads((tmp_path / "summary.json").read_text())
        outcomes = [result["outcome"] for result in results.values()]
        assert passed == ({*outcomes} == {"ok"})
        return outcomes

    return check


@pytest.mark.slow
def test_later_stages_run_after_a_failure_or_a_hang(check, tmp_path):
    assert check(
        fails=python("raise SystemExit(3)"),
        hangs=python("print('so far'); import time; time.sleep(60)", seconds=2),
        missing=Stage(9, ["no-such-sanitizer"]),
        passes=python(""),
    )[1:] == [
        "FAILED: status 3",
        "FAILED: out of time",
        "FAILED: there is no no-such-sanitizer",
        "ok",
    ]
    assert (tmp_path / "hangs.log").read_text() == "so far\n"


def test_nothing_runs_after_a_failed_build_or_the_overall_limit(check):
    assert check(build=python("1 / 0"), kernels=python("")) == ["FAILED: status 1", "NOT RUN"]
    slow = python("import time; time.sleep(60)")
    assert check(0.3, build=slow, kernels=python("")) == ["FAILED: out of time", "NOT RUN"]


def test_stages_keep_the_callers_python_path(check, tmp_path, monkeypatch):
    (tmp_path / "brought_along.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert check(layer=python("import brought_along")) == ["ok", "ok"]


@pytest.mark.slow
def test_skipping_everything_fails_and_a_crash_spares_other_tests(check, tmp_path):
    (tmp_path / "test_skips.py").write_text("import pytest\ndef test_a(): pytest.skip()")
    (tmp_path / "test_dies.py").write_text("import os\ndef test_a(): os._exit(1)\ndef test_b(): 0")
    stages = {
        name: gpu_check.tests(60, "-n1", str(tmp_path / f"test_{name}.py"))
        for name in ("skips", "dies")
    }
    assert check(120, **stages)[1:] == ["FAILED: no test passed", "FAILED: status 1"]
    assert "1 failed, 1 passed" in (tmp_path / "dies.log").read_text()


@pytest.mark.slow
def test_the_forecaster_stage_needs_no_file_readers(check, tmp_path, monkeypatch):
    for name in ("chardet", "python_calamine"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stage = gpu_check.STAGES["forecaster"]
    on_the_cpu = [*stage.command, "-n0", "-k", "gathered_on_the_device and not cuda"]
    assert check(300, forecaster=Stage(240, on_the_cpu)) == ["ok", "ok"]


def test_the_short_form_takes_under_five_minutes(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(gpu_check, "check", lambda *arguments: asked.extend(arguments))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "short"])
    monkeypatch.setenv("OUT", str(tmp_path))
    with pytest.raises(SystemExit):
        gpu_check.main()
    names, out, seconds = asked
    assert (names, out) == (["kernels", "main"], tmp_path) and seconds < 300


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    bench = import_module("gpu")
    monkeypatch.setattr(bench, "BURST_SECONDS", 0)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    return bench


def test_every_table_is_a_stage(bench):
    assert {*bench.TABLES} <= {*gpu_check.STAGES}


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_the_benchmark_times_only_what_is_right(mode, bench, emulated_gpu, undecided):
    emulated_gpu.transposed = b"A"
    case = bench.Case(mode, "float32", bench.CLOCKWORKS[1], (6, 3, 2, 12))
    with pytest.warns(RuntimeWarning):
        row = bench.measure(case, torch.device("cpu"))
    assert {*row["ms"]} == {"torch", "auto", "stock", "padded", "plain"}
    assert {*row["errors"]} == {"mma", "check of mma"} and len(row["chosen"]) == 1


def misbehave(case):
    if case.mode == "raises":
        raise RuntimeError("illegal address")
    return {"ms": {"torch": 3.0, "auto": 2.0}, "errors": {}, "chosen": ["mma"]}


@pytest.mark.slow
def test_the_benchmark_goes_on_after_a_fault(bench):
    modes = "raises", "training"
    todo = [bench.Case(mode, "float32", bench.CLOCKWORKS[0], (1, 1, 1, 1)) for mode in modes]
    failed, timed = bench.rows_of(todo, 300, misbehave)
    assert "illegal address" in bench.line_of(failed)
    (line,) = bench.summary([failed, timed])
    assert "1.50×" in line
