"""Measure how long a device is idle while it waits for data."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.profiler import record_function

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.trace_summary import INPUT_WAIT

_STEPS_IN_FLIGHT = 2


class TimedBatches(Iterator[list[Batch]]):
    """Times each fetch on the device's own clock, between two timestamps in its queue.

    The device reaches the first timestamp only after the previous step. A fetch that overlaps with queued work
    therefore costs nothing, while a wait for the device stage is counted.
    """

    def __init__(self, batches: Iterator[list[Batch]], backend: Backend) -> None:
        self._batches, self._backend = batches, backend
        self._unread: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0
        self.first_wait: float | None = None

    def __next__(self) -> list[Batch]:
        asked = self._backend.timestamp()
        with record_function(INPUT_WAIT):
            batches = next(self._batches)
        self._unread.append((asked, self._backend.timestamp()))
        self._read(leaving=_STEPS_IN_FLIGHT)  # The engine has read the loss of older steps, so this never blocks.
        return batches

    def seconds_waited(self) -> float:
        """Return the total so far. This waits for the device."""
        self._read(leaving=0)
        return self._seconds

    def _read(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            self._seconds += self._backend.seconds_between(*self._unread.popleft())
            if self.first_wait is None:
                self.first_wait = self._seconds


@dataclass(frozen=True)
class DataWait:
    """One rank's time spent waiting for data in one run."""

    host: str
    cores: int
    workers: int
    training_seconds: float
    fraction: float  # The wait, as a fraction of `training_seconds`.
    first_fraction: float  # The same for the first batch alone, which no loader can have ready.
