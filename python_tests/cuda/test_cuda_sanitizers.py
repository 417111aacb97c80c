"""The emulated kernels under AddressSanitizer and UBSan."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator import COMPILER, build


@pytest.mark.slow
def test_emulated_kernels_stay_in_bounds_and_aligned():
    build("address")
    # Python is not instrumented, so the runtime has to be loaded ahead of it.
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": ":".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, Path(__file__).with_name("run_cases.py"), "address"]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
