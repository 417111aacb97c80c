"""Builds, tests, sanitizes and times the CUDA kernels on this machine's GPU, with no network.

It uses the Python that runs it, and installs nothing. Each stage has a time limit and a log, and
the rest go on if it fails.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).parents[2].resolve()
PYTHON = sys.executable
GRACE_SECONDS = 5  # for a benchmark to print its summary


class Stage(NamedTuple):
    seconds: float
    command: list[str]  # in which {out} is its files' stem, and {seconds} its time
    settings: tuple[tuple[str, str], ...] = ()


def tests(seconds, *selection):
    # A test that faults or hangs the device takes only its own worker with it.
    workers = "-n", str(min(4, os.cpu_count())), "--max-worker-restart=30"
    limits = "--timeout=60", "--timeout-method=thread"
    report = "-v", "--tb=short", "--junitxml={out}.xml", "--continue-on-collection-errors"
    command = [PYTHON, "-m", "pytest", *workers, *limits, *report, *selection]
    return Stage(seconds, command, (("OMP_NUM_THREADS", "2"),))


def sanitizer(tool, *settings):
    # CUDA's libraries probe the driver with calls that may fail. Ours are all checked.
    options = "--error-exitcode=1", "--report-api-errors=no", "--kernel-name", "kns=cwt"
    program = PYTHON, "python_tests/cuda/run_cases.py", "cuda"
    return Stage(120, ["compute-sanitizer", *options, "--tool", tool, *program], settings)


def benchmark(seconds, table):
    options = "--out", "{out}.jsonl", "--seconds", "{seconds}"
    return Stage(seconds, [PYTHON, "bench/gpu.py", table, *options])


ON_CUDA = "-k", "cuda or gpu"  # as such a test's name or parameters say
NO_READERS = "-o", "pythonpath=python_tests/cuda/no_readers"
STAGES = {
    "build": Stage(240, [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"]),
    "kernels": tests(120, "-m", "hardware", "python_tests/cuda"),
    "main": benchmark(150, "main"),
    "layer": tests(240, *ON_CUDA, "python_tests/layer"),
    "forecaster": tests(
        120, *ON_CUDA, *NO_READERS, "python_tests/forecast/test_training_on_devices.py"
    ),
    # Without torch's pool, memcheck can see where each tensor ends.
    "memcheck": sanitizer("memcheck", ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")),
    "racecheck": sanitizer("racecheck"),
    "synccheck": sanitizer("synccheck"),
    "shapes": benchmark(300, "shapes"),
    **{
        table: benchmark(90, table)
        for table in ("bfloat16", "inference", "gru", "graph", "profile", "cpu")
    },
}
SHORT, SHORT_SECONDS = ["kernels", "main"], 285


def ahead_of(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def environment():
    return {
        "TORCH_CUDA_ARCH_LIST": "{}.{}".format(*torch.cuda.get_device_capability()),
        **os.environ,
        "CWT_CUDA": "1",
        "PATH": ahead_of("PATH", Path(PYTHON).parent),
        "PYTHONPATH": ahead_of("PYTHONPATH", ROOT),
        "PYTHONUNBUFFERED": "1",  # a stage that runs out of time still shows how far it got
    }


def run(stage, stem, seconds):
    """Return "ok", or what went wrong."""
    fields = {"{out}": str(stem), "{seconds}": str(seconds - GRACE_SECONDS)}
    command = stage.command
    for field, value in fields.items():
        command = [word.replace(field, value) for word in command]
    report = stem.with_suffix(".xml")
    report.unlink(missing_ok=True)
    with stem.with_suffix(".log").open("w") as log:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment() | dict(stage.settings),
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError:
            return f"FAILED: there is no {command[0]}"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any workers that it left
        process.wait()
    if report.exists() and not any(map(passed, ElementTree.parse(report).iter("testcase"))):
        return "FAILED: no test passed"
    return "ok" if status == 0 else f"FAILED: status {status}"


def passed(test):
    return not any(child.tag in ("failure", "error", "skipped") for child in test)


def check(names, out, seconds):
    """Run the build and these stages, and return whether all passed."""
    out.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + seconds
    results = {name: {"outcome": "NOT RUN", "seconds": 0} for name in ["build", *names]}
    for name in results:
        start = time.monotonic()
        limit = min(STAGES[name].seconds, end - start)
        if limit <= 2 * GRACE_SECONDS:
            break
        print(f"\n== {name}", flush=True)
        outcome = run(STAGES[name], out / name, limit)
        results[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        (out / "summary.json").write_text(json.dumps(results, indent=2))
        lines = (out / f"{name}.log").read_text(errors="replace").splitlines()
        print(*(line[:200] for line in lines[-12:]), sep="\n", flush=True)
        if name == "build" and outcome != "ok":
            break
    print(f"\nLogs and results are in {out}")
    for name, result in results.items():
        print(f"{name:11}{result['seconds']:4} s  {result['outcome']}")
    return all(result["outcome"] == "ok" for result in results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"short, or any of {', '.join(STAGES)}")
    out = os.environ.get("OUT") or ROOT / "build/gpu-check"
    parser.add_argument("--out", type=Path, default=out, help="the folder for logs and results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a limit on the whole")
    options = parser.parse_args()
    names = [each for name in options.stages for each in (SHORT if name == "short" else [name])]
    if unknown := {*names} - {*STAGES}:
        parser.error(f"there is no stage {unknown.pop()!r}")
    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} in {PYTHON} finds no CUDA device")
    seconds = (
        min(options.seconds, SHORT_SECONDS) if options.stages == ["short"] else options.seconds
    )
    sys.exit(not check(names or [*STAGES], options.out.resolve(), seconds))


if __name__ == "__main__":
    main()
