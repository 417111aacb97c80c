"""`cwt info`: what this installation can do."""

import json
import platform
from typing import Annotated, Any

import typer

from cwt_ext import __version__


def info(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")] = False,
) -> None:
    """Show versions, the instruction set, threads, and the backend that `auto` picks."""
    facts = _facts()
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<20}{shown or 'none'}")


def _facts() -> dict[str, Any]:
    import torch

    from cwt_ext.backends import auto_backend
    from cwt_ext.backends.native import cuda, kernels_for

    device = "cuda" if torch.cuda.is_available() else "cpu"
    choice = auto_backend(device)
    cpu: Any = kernels_for(torch.device("cpu"))  # the reason, if they cannot run
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "instruction_set": None if isinstance(cpu, str) else cpu.instruction_set(),
        "threads": torch.get_num_threads(),
        "cuda_architectures": cuda.architectures(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "device": device,
        "backend": choice.backend,
        "reason": choice.reason,
    }
