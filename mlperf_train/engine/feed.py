"""A benchmark's whole input pipeline: the loader's workers, then the device stage."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch, Loader
from mlperf_train.data.order import Request, evaluation_size
from mlperf_train.data.split import Split
from mlperf_train.data.thread_loader import ThreadLoader
from mlperf_train.interface.benchmark import Benchmark


class Feed(AbstractContextManager["Feed"]):
    """The workers start at once, but read nothing until `load` is called."""

    def __init__(self, benchmark: Benchmark, backend: Backend, split: Split, cores: int, training: bool) -> None:
        benchmark.adapt_to_kernels(backend.kernels)
        batching, asked = benchmark.batching, benchmark.settings.num_workers
        size = batching.micro if training else evaluation_size(len(split), batching)
        self._ahead = batching.accumulation + 1  # The device stage works this many micro-batches ahead.
        with ExitStack() as resources:
            self.stage = resources.enter_context(closing(benchmark.open_device_stage(backend, size, training)))
            self.stage.warm_up()
            useful = min(benchmark.useful_workers, self.stage.useful_workers or cores)
            self.workers = min(useful, max(1, cores - 1)) if asked is None else asked
            collate = self.stage.wrap_collate(benchmark.collate)
            kind = ThreadLoader if benchmark.loads_in_threads else Loader
            self._loader: Loader | ThreadLoader = kind(split, collate, self.workers, backend.pins_memory)
            resources.push(self._loader)
            self._resources = resources.pop_all()

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        return self.stage.process(self._loader.load(requests), self._ahead)

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)
