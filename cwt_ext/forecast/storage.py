"""A saved model: `model.json` and the safetensors file that it names. Nothing is pickled."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.files import locked, replacing
from cwt_ext.forecast.migrations import FORMAT

DESCRIPTION = "model.json"
_SECONDS_WAITED = 60  # for another process to finish saving
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def write_model(
    folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool
) -> None:
    """Weights are named after their content, so one rename swaps the old model for the new."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a model is saved as a folder")
    weights = safetensors.torch.save({n: t.cpu().contiguous().clone() for n, t in tensors.items()})
    name = _weights_name(weights)
    content = description | {"format": FORMAT, "weights": name}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=1, allow_nan=False)

    home = _home(folder)
    with locked(home / DESCRIPTION, _SECONDS_WAITED):
        if os.path.lexists(folder / DESCRIPTION) and not overwrite:
            raise InputError(
                f"{folder} already holds a model; to replace it, pass `overwrite=True`"
            )
        try:
            replaced = home / _read_description(folder)["weights"]
        except InputError:
            replaced = home / name
        with replacing(home / name, like=replaced) as path:
            path.write_bytes(weights)
        with replacing(folder / DESCRIPTION) as path:
            path.write_text(text + "\n", encoding="utf-8")
        if replaced.name != name:
            replaced.unlink(missing_ok=True)


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = _read_description(folder)
    name = description["weights"]
    try:
        weights = (_home(folder) / name).read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        if _read_description(folder)["weights"] != name:  # an update has just replaced it
            return read_model(folder)
        raise damaged(folder, f"{name} is missing") from None
    if _weights_name(weights) != name:
        raise damaged(folder, f"{name} has changed since it was saved")
    try:
        return description, safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise damaged(folder, f"{name}: {error}") from None


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"the model in {folder} is damaged: {cause}")


def _home(folder: Path) -> Path:
    """Where the weights are: beside the description, if that is a link to another model's."""
    real = Path(os.path.realpath(folder / DESCRIPTION))
    return (
        real.parent if real.name == DESCRIPTION and (folder / DESCRIPTION).is_symlink() else folder
    )


def _read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {DESCRIPTION}")
    try:
        content = json.loads((folder / DESCRIPTION).read_bytes())
    except (ValueError, RecursionError):
        raise damaged(folder, f"{DESCRIPTION} is not JSON") from None
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise damaged(folder, f"{DESCRIPTION} states no format")
    if version > FORMAT:
        raise InputError(
            f"the model in {folder} has format {version}, newer than this version of cwt-ext "
            f"reads ({FORMAT}); upgrade cwt-ext"
        )
    if content.pop("checksum", None) != _checksum(content):
        raise damaged(folder, f"{DESCRIPTION} has changed since it was saved")
    if not _WEIGHTS.fullmatch(str(content.get("weights"))):
        raise damaged(folder, f"{DESCRIPTION} names no weights")
    return content


def _weights_name(weights: bytes) -> str:
    return f"weights-{hashlib.sha256(weights).hexdigest()[:16]}.safetensors"


def _checksum(content: dict[str, Any]) -> str:
    """Of the values and not the text, so that line endings and indentation may change."""
    as_read = json.loads(json.dumps(content))
    return hashlib.sha256(json.dumps(as_read, sort_keys=True).encode()).hexdigest()
