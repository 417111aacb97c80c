"""`cwt info`: what this installation can do."""

import json
import math
import platform
import warnings
from typing import TYPE_CHECKING, Any

from cwt_ext import __version__
from cwt_ext.cli.options import AsJson

if TYPE_CHECKING:
    import torch

# Steps, batch, inputs and units of the default layers that `auto` is shown on a GPU.
_SAMPLES = [(48, 32, 12, 64), (168, 64, 32, 256), (100, 64, 128, 768)]


def info(as_json: AsJson = False) -> None:
    """Show versions, the instruction set, threads, and the backend that `auto` picks."""
    facts = _facts()
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    choices = facts.pop("choices", [])
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<20}{shown or 'none'}")
    for choice in choices:
        print(f"{'training step':<20}{_describe(choice)}")


def _facts() -> dict[str, Any]:
    import torch

    from cwt_ext.backends import auto_backend
    from cwt_ext.backends.native import cuda, kernels_for

    device = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = _gpu_facts(torch.device(device)) if device == "cuda" else {}
    choice = auto_backend(device)
    cpu: Any = kernels_for(torch.device("cpu"))  # the reason, if they cannot run
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "instruction_set": None if isinstance(cpu, str) else cpu.instruction_set(),
        "products": None
        if isinstance(cpu, str)
        else [f"{asked} in {used}" for asked, used in cpu.products().items()],
        "threads": torch.get_num_threads() if isinstance(cpu, str) else cpu.threads(),
        "cuda_architectures": cuda.architectures(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "device": device,
        "backend": choice.backend,
        "reason": choice.reason,
        **on_gpu,
    }


def _gpu_facts(device: "torch.device") -> dict[str, Any]:
    """Let `auto` check and choose, as it would in any other process."""
    import torch

    from cwt_ext import CWTLSTM
    from cwt_ext.backends import decisions, faults

    choices = []
    for dtype in ("float32", "float16"):
        for sample in _SAMPLES:
            like: dict[str, Any] = {"device": device, "dtype": getattr(torch, dtype)}
            known = decisions()
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                CWTLSTM(*sample[2:], **like)(torch.randn(sample[:3], **like))
            for shape in decisions().keys() - known.keys():
                chosen, checked, seconds = decisions()[shape]
                times = {path: round(s * 1e3, 3) for path, s in seconds.items() if s < math.inf}
                choices.append(
                    {
                        "dtype": dtype,
                        "shape": sample,
                        "chosen": chosen,
                        "checked": checked,
                        "ms": times,
                    }
                )
    failed = [f"{path}: {fault}" for (_, path), fault in faults().items()]
    return {"failed_checks": failed, "choices": choices}


def _describe(choice: dict[str, Any]) -> str:
    times = ", ".join(f"{path} {ms:.2f}" for path, ms in choice["ms"].items())
    checked = ", ".join(choice["checked"]) or "none"
    layer = f"{choice['dtype']} {tuple(choice['shape'])}"
    return f"{layer}: {choice['chosen']}; checked {checked}; ms {times}"
