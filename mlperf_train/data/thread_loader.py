"""Threads that read batches ahead of the device, for data whose reading and checking holds no lock in Python.

A batch is read straight into pinned memory. Worker processes would copy it through shared memory first.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch

from mlperf_train.data.loader import PINNING, Batch, Collate, read_batch
from mlperf_train.data.order import Request
from mlperf_train.data.split import Reader, Split

_STEPS_AHEAD = 2  # For each thread.


class ThreadLoader:
    """It works like `Loader`. The threads share one `Reader`, so a shard must allow several reads at once."""

    def __init__(self, split: Split, collate: Collate, workers: int, pin_memory: bool) -> None:
        self._reader, self._collate, self._workers = Reader(split), collate, workers
        self._pinning_device = torch.accelerator.current_device_index() if pin_memory else None
        self._pool = ThreadPoolExecutor(max(1, workers), "loader", self._start_thread)

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        if not self._workers:
            return map(self._step, requests)
        waiting = iter(requests)
        started = deque(self._pool.submit(self._step, each) for each in islice(waiting, _STEPS_AHEAD * self._workers))

        def in_order() -> Iterator[list[Batch]]:
            while started:
                started.extend(self._pool.submit(self._step, each) for each in islice(waiting, 1))
                yield started.popleft().result()

        return in_order()

    def __enter__(self) -> "ThreadLoader":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start_thread(self) -> None:
        if self._pinning_device is not None:
            torch.accelerator.set_device_index(self._pinning_device)  # A new thread would open the first device.
            PINNING.set(True)

    def _step(self, requests: list[Request]) -> list[Batch]:
        batches = [read_batch(self._reader, self._collate, request) for request in requests]
        if self._pinning_device is None:
            return batches
        return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]
