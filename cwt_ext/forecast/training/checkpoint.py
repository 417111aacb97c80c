"""An unfinished run, as one safetensors file that is replaced whole or not at all."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cwt_ext import __version__
from cwt_ext.forecast.files import replacing
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.state import Epoch, TrainingState
from cwt_ext.tables import Table

Identity = dict[str, Any]
"""What a fit or an update starts from, as plain JSON."""


@dataclass
class Phase:
    """One fit or update, with each training that it has begun."""

    identity: Identity
    states: list[TrainingState] = field(default_factory=list)


@dataclass
class Checkpoint:
    phases: list[Phase] = field(default_factory=list)
    has_results: bool = False  # the run had begun to write them, so those beside it are its own

    def write(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}

        def split(state: TrainingState, prefix: str) -> dict[str, Any]:
            values = vars(state) | {"history": [asdict(epoch) for epoch in state.history]}
            tensors.update({prefix + n: v.cpu() for n, v in values.items() if torch.is_tensor(v)})
            return {name: value for name, value in values.items() if not torch.is_tensor(value)}

        phases = [
            (phase.identity, [split(state, f"{i}.{j}.") for j, state in enumerate(phase.states)])
            for i, phase in enumerate(self.phases)
        ]
        description = json.dumps({"stages": phases, "has_results": self.has_results})
        tensors["description"] = _as_tensor(description.encode())
        tensors["checksum"] = _checksum(tensors)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint | None":
        """None if the file is not a whole checkpoint."""
        try:
            tensors = safetensors.torch.load(path.read_bytes())
            if tensors.pop("checksum").tolist() != _checksum(tensors).tolist():
                return None
            description = json.loads(tensors["description"].numpy().tobytes())

            def join(values: dict[str, Any], prefix: str) -> TrainingState:
                own = {
                    n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)
                }
                history = [Epoch(**epoch) for epoch in values["history"]]
                fields: dict[str, Any] = values | own | {"history": history}
                return TrainingState(**fields)

            phases = [
                Phase(identity, [join(state, f"{i}.{j}.") for j, state in enumerate(states)])
                for i, (identity, states) in enumerate(description["stages"])
            ]
            return cls(phases, description["has_results"])
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError):
            return None


def identify(table: Table, settings: Settings, **more: Any) -> Identity:
    """The device is no part of it, so a run may go on where it finds room."""
    identity = {
        "version": __version__,
        "data": table.digest,
        **more,
        **asdict(settings),
    }
    del identity["device"]
    return json.loads(json.dumps(identity))


def difference(theirs: Identity, ours: Identity) -> str:
    """Such as "other data" or "lr 0.003 instead of 0.01"."""
    names = [name for name in ours | theirs if theirs.get(name) != ours.get(name)]
    return ", ".join(
        {"data": "other data", "start": "another model to start from"}.get(
            name, f"{name} {theirs.get(name)} instead of {ours.get(name)}"
        )
        for name in names
    )


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    return _as_tensor(_digest(*(tensors[name].numpy().tobytes() for name in sorted(tensors))))


def _digest(*pieces: bytes) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
