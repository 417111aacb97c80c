"""SIGTERM and Ctrl-C, held back during training until all ranks can stop after the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from cwt_ext.forecast.training.ranks import Ranks

_SECONDS_BETWEEN_POLLS = 0.25
_MOST_STEPS_BETWEEN_POLLS = 100


class StopRequests:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._holding = False
        self._received = 0
        self._polled_at, self._steps, self._steps_between_polls = 0.0, 0, 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can. A signal that the process was told to ignore stays ignored."""
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        """A second signal is held too: Slurm sends one to each process, and torchrun another."""
        self._polled_at, self._steps, self._steps_between_polls = time.monotonic(), 0, 1
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            received, self._received = self._received, 0
        if received:
            stop(received)

    def after_step(self) -> int:
        """The signal that some rank has received, or 0. All ranks get the same answer."""
        if self._ranks.size == 1:
            return self._received
        self._steps += 1
        if self._steps < self._steps_between_polls:
            return 0
        now = time.monotonic()
        # The pace is agreed too, since all must poll after the same steps.
        received, pace = self._ranks.all_reduce_max(
            self._received, (now - self._polled_at) / self._steps
        )
        fitting = int(_SECONDS_BETWEEN_POLLS / max(pace, 1e-6))
        self._polled_at, self._steps = now, 0
        self._steps_between_polls = min(fitting, _MOST_STEPS_BETWEEN_POLLS)
        return int(received)

    def _receive(self, number: int, frame: object) -> None:
        if not self._holding:
            stop(number)
        self._received = number


def stop(number: int) -> NoReturn:
    """Unwind, and end with the status that a shell gives for the signal."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
