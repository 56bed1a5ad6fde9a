"""Worker processes that read and collate batches ahead of the device."""

import math
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from mlperf_train.data.order import Request
from mlperf_train.data.split import Reader, Sample, Split
from mlperf_train.errors import InputError, first_line
from mlperf_train.host.signals import describe_exit
from mlperf_train.host.worker import become_worker

Batch = dict[str, Tensor]
Collate = Callable[[list[Sample], Sequence[int] | None], Batch]
_Step = dict[str, tuple[Tensor, list[Sequence[int]]]]

_ADVICE = "Check host memory and /dev/shm, or lower NUM_WORKERS."
PINNING = ContextVar("pinning", default=False)  # It is true in the threads of a loader that pins memory.


def empty_batch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a tensor for `collate` to fill. A worker puts it in shared memory, to send it without a copy."""
    if get_worker_info() is None or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, pin_memory=PINNING.get())
    try:
        storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    except RuntimeError as error:
        raise _cannot_send(error) from error
    return torch.empty(0, dtype=dtype).set_(storage).view(*shape)


def all_real(batch: Batch, size: int) -> Batch:
    """Give a batch of `size` samples the field "real", as a loader would if none of them were padding."""
    return batch | {"real": torch.ones(size, dtype=torch.bool)}


def read_batch(reader: Reader, collate: Collate, request: Request) -> Batch:
    batch = collate(reader.read(request.indices), request.seeds)
    return batch | {"real": torch.arange(len(request.indices)) < request.real}


class Loader:
    """Starts its workers at once, with nothing to do, so that their start-up is not timed."""

    def __init__(self, split: Split, collate: Collate, workers: int, pin_memory: bool) -> None:
        self._queue = _Queue()
        self._loader: DataLoader[Any] | None = DataLoader(
            _Batches(split, collate),
            batch_size=None,
            sampler=self._queue,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # The default generator is the one that dropout uses.
        )
        for _ in range(2):  # The first pass starts the workers, and the second waits for their answer.
            iter(self._loader)

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        """Start reading. Each batch gains a field "real", which is false for the samples that pad it."""
        assert self._loader is not None
        self._queue.requests = requests
        return map(_split_or_raise, iter(self._loader))

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Stop the workers. A worker's death can raise an error anywhere in the rank, so it is explained here."""
        iterator: Any = self._loader._iterator if self._loader is not None else None
        self._loader = None
        if iterator is None:
            return
        deaths = [worker.exitcode for worker in iterator._workers if worker.exitcode is not None]
        # torch stops workers only when the iterator is collected, which an exception's traceback would delay.
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()  # A stuck worker ignores torch's SIGTERM, and Python would wait for it at exit.
        if deaths and isinstance(error, Exception):
            raise InputError(f"a loader worker {describe_exit(deaths[0])}. {_ADVICE}") from error


class _Queue:
    requests: Iterable[list[Request]] = ()

    def __iter__(self) -> Iterator[list[Request]]:
        return iter(self.requests)


class _PickledStep:
    """A queue would pickle the step in a thread, where a failure would leave the rank waiting for ever."""

    def __init__(self, step: _Step) -> None:
        try:
            self._pickled = bytes(ForkingPickler.dumps(step))
        except (RuntimeError, OSError) as error:
            raise _cannot_send(error) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._pickled,)


class _Batches(Dataset[_Step | _PickledStep | InputError]):
    def __init__(self, split: Split, collate: Collate) -> None:
        self._split, self._collate = split, collate
        self._reader: Reader | None = None

    def __getitem__(self, requests: list[Request]) -> _Step | _PickledStep | InputError:
        try:
            step = _join([self._batch(request) for request in requests])
            return step if get_worker_info() is None else _PickledStep(step)
        except InputError as error:
            return error  # If a worker raised it, torch would wrap it in a traceback.

    def _batch(self, request: Request) -> Batch:
        self._reader = self._reader or Reader(self._split)
        return read_batch(self._reader, self._collate, request)


def _join(batches: list[Batch]) -> _Step:
    """Concatenate the micro-batches, because every tensor that leaves a worker holds a file descriptor."""
    fields = {name: [batch[name] for batch in batches] for name in batches[0]}
    return {name: (_concatenate(parts), [part.shape for part in parts]) for name, parts in fields.items()}


def _concatenate(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    flat = [part.reshape(-1) for part in parts]  # The micro-batches may differ in any dimension.
    return torch.cat(flat, out=empty_batch([sum(map(len, flat))], parts[0].dtype))


def _separate(joined: Tensor, shapes: list[Sequence[int]]) -> list[Tensor]:
    if len(shapes) == 1:
        return [joined]
    return [part.view(shape) for part, shape in zip(joined.split(list(map(math.prod, shapes))), shapes, strict=True)]


def _unpack(pickled: bytes) -> _Step | InputError:
    try:
        return pickle.loads(pickled)  # It fetches each tensor's file descriptor from the worker.
    except (RuntimeError, OSError, EOFError) as error:
        return _cannot_send(error)


def _split_or_raise(step: _Step | InputError) -> list[Batch]:
    if isinstance(step, InputError):
        raise step
    parts = zip(*(_separate(joined, shapes) for joined, shapes in step.values()), strict=True)
    return [dict(zip(step, tensors, strict=True)) for tensors in parts]


def _cannot_send(error: Exception) -> InputError:
    return InputError(f"a loader worker cannot hand over its batch: {first_line(error).rstrip('.')}. {_ADVICE}")


def _start_worker(_: int) -> None:
    become_worker()
    sys.excepthook = _ignore_disconnection


def _ignore_disconnection(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Stay silent when a rank is stopped during a fetch, which closes its connection to the worker."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, traceback)
