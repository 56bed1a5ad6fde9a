"""Worker processes that read and collate batches ahead of the device."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mlperf_train.data.order import Request
from mlperf_train.data.split import Reader, Sample, Split
from mlperf_train.errors import InputError
from mlperf_train.signals import STOP_SIGNALS

Batch = dict[str, Tensor]
Collate = Callable[[list[Sample], Sequence[int] | None], Batch]
_Step = dict[str, tuple[Tensor, list[int]]]


class Loader:
    """Starts its workers at once, with nothing to do, so that their start-up stays off the clock."""

    def __init__(self, split: Split, collate: Collate, workers: int, pin_memory: bool) -> None:
        self._queue = _Queue()
        self._loader: DataLoader[_Step | InputError] | None = DataLoader(
            _Batches(split, collate),
            batch_size=None,
            sampler=self._queue,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
            worker_init_fn=_leave_signals_to_the_rank,
            generator=torch.Generator(),  # Or it would draw from the generator that dropout uses.
        )
        for _ in range(2):  # The first pass starts the workers, and the second waits for their answer.
            iter(self._loader)

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        """Reading begins with this call. Each batch gains "real", which is false for filler samples."""
        assert self._loader is not None
        self._queue.requests = requests
        return map(_split_or_raise, iter(self._loader))

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # torch stops workers only when the iterator is collected, which an exception's traceback would delay.
        if self._loader is not None and self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._loader = None


class _Queue:
    requests: Iterable[list[Request]] = ()

    def __iter__(self) -> Iterator[list[Request]]:
        return iter(self.requests)


class _Batches(Dataset[_Step | InputError]):
    def __init__(self, split: Split, collate: Collate) -> None:
        self._split, self._collate = split, collate
        self._reader: Reader | None = None

    def __getitem__(self, requests: list[Request]) -> _Step | InputError:
        try:
            return _join([self._batch(request) for request in requests])
        except InputError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.

    def _batch(self, request: Request) -> Batch:
        self._reader = self._reader or Reader(self._split)
        batch = self._collate(self._reader.read(request.indices), request.seeds)
        return batch | {"real": torch.arange(len(request.indices)) < request.real}


def _join(batches: list[Batch]) -> _Step:
    """Every tensor that leaves a worker holds a file descriptor, so a step travels as one tensor for each field."""
    fields = {name: [batch[name] for batch in batches] for name in batches[0]}
    return {
        name: (torch.cat(parts) if len(parts) > 1 else parts[0], list(map(len, parts)))
        for name, parts in fields.items()
    }


def _split_or_raise(step: _Step | InputError) -> list[Batch]:
    if isinstance(step, InputError):
        raise step
    parts = zip(*(joined.split(lengths) for joined, lengths in step.values()), strict=True)
    return [dict(zip(step, tensors, strict=True)) for tensors in parts]


def _leave_signals_to_the_rank(_: int) -> None:
    """A terminal or a scheduler signals every process. A worker that died of it would look like a crash."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    sys.excepthook = _report_unless_hung_up


def _report_unless_hung_up(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A rank that is stopped while it fetches a batch hangs up on the worker's thread that hands batches over."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, traceback)
