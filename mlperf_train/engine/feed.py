"""A benchmark's batches, from the files to the stepper."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from mlperf_train.backends.base import Backend
from mlperf_train.data.images.device_decoder import DeviceDecoder
from mlperf_train.data.loader import Batch, Collate, Loader
from mlperf_train.data.order import Request, evaluation_size
from mlperf_train.data.split import Split
from mlperf_train.interface.benchmark import Benchmark

_USEFUL_READERS = 6  # Workers that only read files, since the device decodes.


class Feed:
    """Starts at once, and reads nothing until `load`."""

    def __init__(
        self, benchmark: Benchmark[Any, Any], backend: Backend, split: Split, cores: int, training: bool
    ) -> None:
        images, batching, asked = benchmark.images, benchmark.batching, benchmark.settings.num_workers
        collate: Collate = benchmark.collate
        useful = benchmark.useful_workers
        self.host_fallbacks = 0  # Images so far that were meant for the device's decoder, and that it cannot take.
        self._decoder: DeviceDecoder | None = None
        self._ahead = batching.accumulation + 1
        with ExitStack() as resources:
            if images and images.decoder == "device":
                view = images.training if training else images.evaluation
                size = batching.micro if training else evaluation_size(len(split), batching)
                self._decoder = resources.enter_context(closing(backend.open_decoder(view, size)))
                self._decoder.warm_up()
                collate, useful = self._decoder.packer(collate), min(useful, _USEFUL_READERS)
            self.workers = max(1, min(useful, cores - 1)) if asked is None else asked
            self._loader = resources.enter_context(Loader(split, collate, self.workers, backend.pins_memory))
            self._resources = resources.pop_all()

    def load(self, requests: Iterable[list[Request]]) -> Iterator[list[Batch]]:
        steps = self._loader.load(requests)
        return self._counted(self._decoder.finish(steps, self._ahead)) if self._decoder else steps

    def _counted(self, steps: Iterator[tuple[list[Batch], int]]) -> Iterator[list[Batch]]:
        for step, fallbacks in steps:
            self.host_fallbacks += fallbacks
            yield step

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)
