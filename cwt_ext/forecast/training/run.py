"""Training that is spread over ranks and survives interruption.

A run resumes by doing everything again but the training steps: reading, the linear path and the
back-test are quick and repeatable, and each training takes up the state that it had reached.
"""

import glob
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cwt_ext.errors import InputError
from cwt_ext.forecast.files import locked, remove_partials
from cwt_ext.forecast.settings import Settings
from cwt_ext.forecast.training.checkpoint import Checkpoint, Phase, difference, identify
from cwt_ext.forecast.training.ranks import Ranks, joined
from cwt_ext.forecast.training.state import TrainingState
from cwt_ext.forecast.training.stopping import StopRequests, stop
from cwt_ext.tables import Table

_MOST_SECONDS_UNSAVED = 60

_log = logging.getLogger(__name__)


class TrainingRun:
    """What `training_run` gives. `TrainingRun()` is one process that keeps no checkpoint."""

    def __init__(
        self, ranks: Ranks | None = None, path: Path | None = None, overwrite: bool = False
    ) -> None:
        self.ranks = ranks or Ranks()
        self.stop_requests = StopRequests(self.ranks)
        self._path, self._overwrite = path, overwrite
        self._checkpoint = self.ranks.on_rank_zero(self._read)
        self._phases_begun = self._trainings_begun = 0
        self._saved_at = time.monotonic()

    @property
    def has_results(self) -> bool:
        """Whether an earlier attempt got as far as `claim_results`."""
        return self._checkpoint.has_results

    def claim_results(self) -> None:
        """Note that results are about to be written, so that the next attempt may replace them."""
        self._checkpoint.has_results = True
        self.ranks.on_rank_zero(self.save)

    def begin(self, table: Table, settings: Settings, **more: Any) -> None:
        """Start a fit or an update, which must be that of the other ranks and of the checkpoint."""
        if self._path is None and self.ranks.size == 1:
            return
        identity = identify(table, settings, **more)
        first, *others = self.ranks.all_gather(identity)
        for rank, other in enumerate(others, start=1):
            if other != first:
                raise InputError(f"unlike rank 0, rank {rank} has {difference(other, first)}")

        phases, position = self._checkpoint.phases, self._phases_begun
        if position < len(phases) and phases[position].identity != identity:
            self._give_up(f"it was made with {difference(phases[position].identity, identity)}")
            del phases[position:]
            self._checkpoint.has_results = False
        if position == len(phases):
            phases.append(Phase(identity))
        self._phases_begun, self._trainings_begun = position + 1, 0

    @contextmanager
    def training(self, state: TrainingState) -> Iterator[None]:
        """Move `state` to where this training had got, and keep it in every later checkpoint."""
        if self._path is not None:
            states = self._checkpoint.phases[self._phases_begun - 1].states
            position = self._trainings_begun
            if position < len(states):
                state.continue_from(states[position])
                self._tell(f"Resuming from {self._path} after {_position(state)}.")
            states[position : position + 1] = [state]
            self._trainings_begun += 1
        with self.stop_requests.held():
            yield

    def after_step(self, state: TrainingState) -> None:
        if number := self.stop_requests.after_step():
            self.ranks.on_rank_zero(self.save)
            if self._path is not None:
                self._tell(f"Stopped and saved after {_position(state)}; run it again to resume.")
            stop(number)
        if time.monotonic() - self._saved_at > _MOST_SECONDS_UNSAVED:
            self.save()

    def save(self) -> None:
        """Every rank holds the same state, so the first saves it and no other need know."""
        if self._path is not None and self.ranks.is_rank_zero:
            try:
                self._checkpoint.write(self._path)
            except OSError as error:
                kept = "; the previous one is whole" if self._path.exists() else ""
                cause = error.strerror or error
                raise OSError(f"cannot save the checkpoint {self._path}: {cause}{kept}") from error
        self._saved_at = time.monotonic()

    def abandon_phase(self) -> None:
        """Forget a fit or an update that cannot succeed, or it would bar other settings."""
        if self._path is not None:
            self._phases_begun -= 1
            del self._checkpoint.phases[self._phases_begun :]
            self.ranks.on_rank_zero(self.save if self._checkpoint.phases else self._remove)

    def finish(self) -> None:
        self.ranks.barrier()  # the checkpoint stays until every rank has done its work
        self.ranks.on_rank_zero(self._remove)

    def _read(self) -> Checkpoint:
        if self._path is None:
            return Checkpoint()
        remove_partials(self._path.parent, glob.escape(self._path.name))
        checkpoint = Checkpoint.read(self._path) if self._path.exists() else Checkpoint()
        if checkpoint is None:
            self._give_up("it is damaged, or not a checkpoint of this version")
        return checkpoint or Checkpoint()

    def _remove(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _give_up(self, cause: str) -> None:
        problem = f"cannot resume from {self._path}: {cause}"
        if not self._overwrite:
            raise InputError(f"{problem}. To discard it and start again, pass `overwrite=True`")
        self._tell(f"Starting again; {problem}.")

    def _tell(self, text: str) -> None:
        if self.ranks.is_rank_zero:
            _log.warning(text)


@contextmanager
def training_run(
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    overwrite: bool = False,
) -> Iterator[TrainingRun]:
    """Give this as `run=` to `Forecaster.fit` and `update`.

    Under torchrun the ranks share each batch. Training resumes from the file `checkpoint` if it
    is there, and the file is removed when the block ends without an error. A checkpoint that does
    not suit is refused, or with `overwrite` discarded. `device` is that of the forecaster.
    """
    path = None if checkpoint is None else Path(checkpoint)
    with joined(device) as ranks, exclusive(path, ranks):
        run = TrainingRun(ranks, path, overwrite)
        with run.stop_requests.listening():
            yield run
            run.finish()


@contextmanager
def exclusive(path: Path | None, ranks: Ranks) -> Iterator[None]:
    """Rank zero locks `path` for the job. If another job has it, every rank is refused."""
    with ExitStack() as stack:
        if path is not None:
            ranks.on_rank_zero(lambda: stack.enter_context(locked(path)))
        yield


def _position(state: TrainingState) -> str:
    epochs = len(state.history)
    return f"batch {state.batches} of epoch {epochs + 1}" if state.batches else f"epoch {epochs}"
