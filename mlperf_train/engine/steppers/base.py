"""What the engine needs from whatever takes its optimizer steps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch, without_filler
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.world import World


class Stepper(ABC):
    """Every rank calls every method."""

    gradient_norm: Tensor | None = None  # Of the last step's whole gradient, before it was clipped.

    def __init__(self, benchmark: Benchmark[Any, Any], backend: Backend, world: World) -> None:
        self._benchmark, self._backend, self._world = benchmark, backend, world

    @abstractmethod
    def step(self, micro_batches: Sequence[Batch], learning_rate: float) -> Tensor:
        """Returns the mean loss of the global batch, or `NO_LOSS` if it has nothing to predict."""

    @abstractmethod
    def evaluate(self, batches: Iterator[Batch]) -> Tensor:
        """The benchmark's metric over the batches of all ranks."""

    @abstractmethod
    def discard_updates(self) -> AbstractContextManager[None]:
        """Steps taken inside leave no trace in the weights, the statistics or the optimizer."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def _compile(self, models: Iterable[nn.Module]) -> None:
        benchmark, backend = self._benchmark, self._backend
        if backend.compiles:
            torch.compiler.reset()  # Earlier runs of this process would count against the recompile limit.
            for region in (region for model in models for region in benchmark.compile_regions(model)):
                backend.compile(region, benchmark.one_shape)

    def _metric(self, model: nn.Module, batches: Iterator[Batch]) -> Tensor:
        """Where each rank evaluates whole samples."""
        if self._benchmark.needs_whole_set:
            return self._metric_of_whole_set(model, batches)
        totals = torch.zeros(2, dtype=self._backend.widest_float, device=self._backend.device)
        for batch in batches:
            real, *terms = self._terms(model, batch)
            totals += torch.stack(terms).where(real, 0).sum(1)
            self._backend.mark_step()
        numerator, denominator = self._world.all_reduce(totals)
        return numerator / denominator

    def _metric_of_whole_set(self, model: nn.Module, batches: Iterator[Batch]) -> Tensor:
        """The filler is dropped on the host, so that no shape on the device depends on values."""
        evaluated = []
        for batch in batches:
            evaluated.append(self._terms(model, batch))
            self._backend.mark_step()
        real, *terms = (self._from_all_ranks(torch.stack(parts)) for parts in zip(*evaluated, strict=True))
        return self._benchmark.metric(*without_filler(terms, real))

    def _terms(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """Which samples are real, and then what the benchmark makes of each."""
        batch = self._backend.upload(batch)
        with self._backend.autocast():
            terms = self._benchmark.evaluate(model, batch)
        return [batch["real"], *(term.to(self._backend.widest_float) for term in terms)]

    def _from_all_ranks(self, own: Tensor) -> Tensor:
        """From [batches, size, ...] to the samples in the set's order. A sum gathers, as every device has one."""
        own = own.to(self._backend.widest_float)
        slots = [own if rank == self._world.rank else torch.zeros_like(own) for rank in range(self._world.size)]
        return self._world.all_reduce(torch.stack(slots, dim=1)).cpu().flatten(0, 2)
