"""A benchmark's batches, from the files to the stepper."""

from collections.abc import Iterable, Iterator
from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.benchmark import Benchmark
from mlperf_train.data.loader import Batch, Loader
from mlperf_train.data.order import Request
from mlperf_train.data.split import Split


class Feed:
    """Starts at once, and reads nothing until `load`."""

    def __init__(
        self, benchmark: Benchmark[Any, Any], backend: Backend, split: Split, cores: int, training: bool
    ) -> None:
        workers = benchmark.settings.num_workers
        self.workers = max(1, min(benchmark.useful_workers, cores - 1)) if workers is None else workers
        self.host_fallbacks = 0  # Images so far that were meant for the device's decoder, and that it cannot take.
        self._loader = Loader(split, benchmark.collate, self.workers, backend.pins_memory)

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        return self._loader.load(requests)

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *error: Any) -> None:
        self._loader.__exit__(*error)
