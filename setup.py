"""Drives CMake and Ninja, which hold the whole description of the native build."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
NO_NVCC = (
    "cwt-ext: built WITHOUT the CUDA kernels, since nvcc is not on the PATH or under CUDA_HOME. "
    "On a GPU the layers will use torch's own operations. For the kernels, install the CUDA "
    "toolkit (12 or newer) and install cwt-ext again. CWT_CUDA=0 silences this."
)


def tell(message: str) -> None:
    """pip hides the output of a build that succeeds, so this goes to the terminal as well."""
    print(message, file=sys.stderr)
    if not sys.stderr.isatty():
        with suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\n{message}", file=terminal)


class BuildWithCMake(build_ext):
    def run(self) -> None:
        packages = ROOT if self.inplace else Path(self.build_lib).resolve()
        # An editable install keeps its objects, so that the next build is incremental.
        objects = str(ROOT / "build" / "editable") if self.inplace else self.build_temp
        configure = [
            *("cmake", "-S", str(ROOT), "-B", objects, "-G", "Ninja"),
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja') or 'ninja'}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={packages / 'cwt_ext'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        if not self.inplace:
            # A cache left by an earlier install would overrule CXX and CMAKE_ARGS.
            configure.append("--fresh")
        for command in (configure, ["cmake", "--build", objects]):
            if subprocess.run(command).returncode:
                raise SystemExit(
                    "error: cwt-ext's kernels did not build; the cause is above. If it lies with "
                    "CUDA or nvcc, set CWT_CUDA=0 to build without the CUDA kernels."
                )
        if os.environ.get("CWT_CUDA") != "0" and not any(packages.glob("cwt_ext/_cuda.*")):
            tell(NO_NVCC)


setup(ext_modules=[Extension("cwt_ext._cpu", sources=[])], cmdclass={"build_ext": BuildWithCMake})
