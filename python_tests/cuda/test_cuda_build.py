"""The CUDA part of the build. None of it needs a GPU."""

import fcntl
import os
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from emulator import ROOT

from cwt_ext.backends.native import cuda

TOOLS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # CMake and Ninja
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")


def run(*command, **settings):
    environment = os.environ | {"PATH": TOOLS} | settings
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def targets_for(requested, tmp_path):
    script = tmp_path / "targets.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        include("{ROOT}/csrc/cuda/architectures.cmake")
        cwt_cuda_architectures("{requested}" "sm_70;sm_75;sm_80;sm_86;sm_89;sm_90" flags names)
        message(STATUS "${{names}}")
    """)
    return run("cmake", "-P", script)


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("", "sm_75;sm_80;sm_86;sm_90;compute_90"),
        ("9.0", "sm_90"),
        ("8.0;8.6+PTX", "sm_80;sm_86;compute_86"),
        ("7.0 7.5 9.0a 12.0", "sm_75;sm_90a"),
        ("Ada;Hopper;9.0", "sm_89;compute_89;sm_90;compute_90"),
    ],
)
def test_the_architecture_list_is_honoured(requested, expected, tmp_path):
    assert targets_for(requested, tmp_path).stdout.split() == ["--", expected]


@pytest.mark.parametrize("requested", ["sm_90", "6.1"])
def test_a_useless_architecture_list_is_refused(requested, tmp_path):
    outcome = targets_for(requested, tmp_path)
    assert outcome.returncode != 0 and "TORCH_CUDA_ARCH_LIST" in outcome.stderr


@pytest.mark.slow
def test_a_broken_nvcc_names_the_switch_that_avoids_it(tmp_path):
    build = (sys.executable, "setup.py", "build_ext", "-b", tmp_path / "lib", "-t", tmp_path)
    failed = run(*build, CUDACXX=shutil.which("false"), CWT_CUDA="")
    assert failed.returncode != 0 and "CWT_CUDA=0" in failed.stderr

    again = run("cmake", tmp_path, CUDACXX=shutil.which("false"), CWT_CUDA="0")
    assert again.returncode == 0 and "without the CUDA kernels" in again.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "told"), [("", True), ("0", False)])
def test_a_build_without_nvcc_says_so_on_the_terminal(switch, told, tmp_path):
    cmake = tmp_path / "cmake"  # as the real one, it succeeds and makes no CUDA module
    cmake.symlink_to(shutil.which("true"))
    build = (sys.executable, "setup.py", "build_ext", "-b", tmp_path / "lib", "-t", tmp_path)
    terminal, its_other_end = os.openpty()
    subprocess.run(
        build,
        cwd=ROOT,
        env=os.environ | {"PATH": str(tmp_path), "CWT_CUDA": switch},
        capture_output=True,  # as pip does
        check=True,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(its_other_end, termios.TIOCSCTTY),
    )
    os.write(its_other_end, b"end")
    assert (b"WITHOUT the CUDA kernels" in os.read(terminal, 4096)) == told
    os.close(terminal)
    os.close(its_other_end)


@needs_nvcc
@pytest.mark.skipif(os.environ.get("CWT_CUDA") == "0", reason="switched off")
def test_the_kernels_were_built_and_load():
    assert any(name.startswith("sm_") for name in cuda.architectures())


@pytest.mark.slow
@needs_nvcc
def test_no_kernel_spills_registers_or_calls_host_code_on_an_h100(tmp_path):
    target = ("-arch=sm_90", "-cubin", "-o", tmp_path / "kernels")
    # nvcc only warns when a kernel reaches host code through a __host__ __device__ template.
    checks = "-Werror=all-warnings", "-Xptxas=-warn-spills,-warn-lmem-usage,-Werror"
    for source in (ROOT / "csrc/cuda").glob("*.cu"):
        outcome = run("nvcc", "-std=c++20", "-ftz=true", "-Icsrc", *checks, *target, source)
        assert outcome.returncode == 0, outcome.stderr
