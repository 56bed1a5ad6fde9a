"""How long a run's devices stood idle for want of data, and what its user can do about that."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch

INPUT_BOUND = 0.05  # The share of the training time from which a wait is worth a change.
_SECONDS_WORTH_SAVING = 10  # In a run that is not official. In one that is, every second is part of the score.
_STEPS_IN_FLIGHT = 2
_MOST_WORKERS = 256


class TimedBatches(Iterator[list[Batch]]):
    """Times each fetch on the device's own clock, between two timestamps in its queue.

    The device gets to the first only when the step before is done. So what the host waits behind queued work is not
    counted, and what the device waits for its own decoder is.
    """

    def __init__(self, batches: Iterator[list[Batch]], backend: Backend) -> None:
        self._batches, self._backend = batches, backend
        self._unread: deque[tuple[Any, Any]] = deque()
        self._seconds = 0.0
        self.first_wait: float | None = None

    def __next__(self) -> list[Batch]:
        asked = self._backend.timestamp()
        batches = next(self._batches)
        self._unread.append((asked, self._backend.timestamp()))
        self._read(leaving=_STEPS_IN_FLIGHT)  # The engine has read the loss of the others, so this never waits.
        return batches

    def seconds_waited(self) -> float:
        """In all so far. Waits for the device."""
        self._read(leaving=0)
        return self._seconds

    def _read(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            self._seconds += self._backend.seconds_between(*self._unread.popleft())
            if self.first_wait is None:
                self.first_wait = self._seconds


@dataclass(frozen=True)
class RankInput:
    """How one rank was fed in one run."""

    host: str
    cores: int
    workers: int
    training_seconds: float
    share: float  # Of those, spent waiting.
    first_share: float  # The part of that for the first batch, which no loader can have ready.


def verdict(
    ranks: Sequence[RankInput],
    settings: Any,
    on_accelerator: bool,
    cached: bool,
    bench_command: str,
    official: bool = False,
) -> str | None:
    """None unless the advice would save time that matters. `cached` data is read from a copy in the user cache."""
    number, worst = max(enumerate(ranks), key=lambda item: item[1].share - item[1].first_share)
    avoidable = worst.share - worst.first_share
    if avoidable < INPUT_BOUND or (not official and avoidable * worst.training_seconds < _SECONDS_WORTH_SAVING):
        return None
    who = f"rank {number} on {worst.host}, the worst of {len(ranks)}," if len(ranks) > 1 else "it"
    waited = f"{who} waited for data for {worst.share:.1%} of the training time"
    move = f"copy {settings.datadir or 'the data'}" + " and point MLPERF_TRAIN_CACHE" * cached
    remedies = [
        *_remedies(worst, settings, on_accelerator),
        f"if the cores are not busy, {move} to faster storage, such as a local disk",
        f"measure the loader alone: {bench_command}",
    ]
    return "\n  - ".join([f"input-bound: {waited}, with {worst.workers} worker(s) on {worst.cores} core(s)", *remedies])


def _remedies(rank: RankInput, settings: Any, on_accelerator: bool) -> Iterator[str]:
    if getattr(settings, "decoder", None) == "device":
        yield "try DECODER=host, since the device's decoder may be the limit"
    room = min(max(1, rank.cores - 1), _MOST_WORKERS)  # One core is the rank's own.
    if rank.workers < room and rank.cores > 1:
        yield f"set NUM_WORKERS={room}"
    else:
        yield "give each rank more cores, with a larger allocation or fewer ranks on a node, and raise NUM_WORKERS"
    if on_accelerator and getattr(settings, "decoder", None) == "host":
        yield "set DECODER=device, which moves the decoding of JPEG files off the cores"
