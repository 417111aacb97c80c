"""A saved model: `model.json` and the safetensors file that it names. Nothing is pickled."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from cwt_ext.errors import InputError
from cwt_ext.forecast.migrations import FORMAT

DESCRIPTION = "model.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, pattern: str) -> None:
    """Remove what processes left when killed inside `replacing`, for names that match."""
    for partial in folder.glob(f".{'[0-9a-f]' * 8}.{pattern}"):
        partial.unlink(missing_ok=True)


def write_model(
    folder: Path, description: dict[str, Any], tensors: dict[str, Tensor], overwrite: bool
) -> None:
    """Weights are named after their content, so one rename swaps the old model for the new."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a model is saved as a folder")
    if os.path.lexists(folder / DESCRIPTION) and not overwrite:
        raise InputError(f"{folder} already holds a model; pass overwrite=True to replace it")
    try:
        replaced = _read_description(folder)["weights"]
    except InputError:
        replaced = None
    weights = safetensors.torch.save({n: t.cpu().contiguous().clone() for n, t in tensors.items()})
    content = {"format": FORMAT, "weights": _weights_name(weights), **description}
    text = json.dumps(content | {"checksum": _checksum(content)}, indent=1, allow_nan=False)

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _weights_name(weights)) as path:
        path.write_bytes(weights)
    with replacing(folder / DESCRIPTION) as path:
        path.write_text(text + "\n", encoding="utf-8")
    if replaced not in (None, content["weights"]):
        (folder / replaced).unlink(missing_ok=True)


def read_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = _read_description(folder)
    name = description["weights"]
    if not (folder / name).is_file():
        raise damaged(folder, f"{name} is missing")
    weights = (folder / name).read_bytes()
    if _weights_name(weights) != name:
        raise damaged(folder, f"{name} has changed since it was saved")
    try:
        return description, safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise damaged(folder, f"{name}: {error}") from None


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"the model in {folder} is damaged: {cause}")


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
