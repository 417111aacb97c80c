"""The ways to compute one layer."""

import sys

import torch  # noqa: F401  (first, since loading it loads this package's modules)

from cwt_ext.backends.autotune import decisions, faults, fixed_choice
from cwt_ext.backends.native import cuda
from cwt_ext.backends.selection import Backend, BackendChoice, auto_backend

__all__ = [
    "Backend",
    "BackendChoice",
    "auto_backend",
    "cuda",
    "decisions",
    "faults",
    "fixed_choice",
]

sys.modules[f"{__name__}.cuda"] = cuda  # the manual's path to its settings
