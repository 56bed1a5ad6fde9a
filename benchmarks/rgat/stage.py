"""R-GAT's input. The loader's workers sample, and each rank then fetches the sampled nodes' features.

The thread that takes the steps starts every collective, in the step's own process groups. So all ranks start them in
one order: the features of step n + 1, then step n. The device fetches the first while it computes the second.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.rgat.data import DTYPES, TRAIN, VALIDATION, Edges, Prepared
from mlperf_train.benchmarks.rgat.sampler import Sampler, Subgraph, library
from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.loader import Batch, Collate, all_real
from mlperf_train.data.sharded_rows import RowOwners, ShardedRows, read_into_page_cache
from mlperf_train.data.split import Sample
from mlperf_train.host.c_library import fallback_warning
from mlperf_train.parallel.world import World

ENLARGED = "enlarged_batches"
_REQUEST_GRANULE = 256
# A run's two stages share one copy of the features.
_FEATURES: WeakValueDictionary[tuple[Path, str], ShardedRows] = WeakValueDictionary()


@dataclass(frozen=True)
class _Sampling:
    """The work of a loader's worker."""

    sampler: Sampler
    owners: RowOwners
    one_shape: bool  # Whether the requests to other ranks must have one shape too.

    def sampled(self, batch: Batch, growth: int = 0) -> Batch:
        subgraph = self.sampler.sample(batch["papers"].numpy(), int(batch["seed"].numpy()), growth)
        return batch | self.routed(subgraph)

    def routed(self, subgraph: Subgraph) -> Batch:
        usual = -(-sum(subgraph.shapes.rows) // self.owners.ranks) + _REQUEST_GRANULE
        fields = self.owners.route(list(subgraph.nodes.values()), usual if self.one_shape else _REQUEST_GRANULE)
        fields |= {"seeds": subgraph.seeds, "growth": np.array(subgraph.growth)}
        return {name: torch.from_numpy(values) for name, values in fields.items()} | {"edges": subgraph.edges}


@dataclass(frozen=True)
class _Collate:
    collate: Collate
    sampling: _Sampling

    def __call__(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        assert seeds is not None
        seed = np.random.SeedSequence(seeds[0]).generate_state(1, np.uint64)[0] >> np.uint64(1)
        return self.sampling.sampled(self.collate(samples, seeds) | {"seed": torch.tensor(int(seed))})


class NeighbourStage(DeviceStage):
    has_collectives = True

    def __init__(self, prepared: Prepared, sizes: Sizes, backend: Backend, batch_size: int, ranks: int) -> None:
        self._prepared, self._sizes, self._backend, self._batch_size = prepared, sizes, backend, batch_size
        self._dtype, self._enlarged = DTYPES[prepared.settings.feature_dtype], 0
        sampler = Sampler(sizes, Edges(prepared.folder), compiled=prepared.settings.compile is not False)
        owners = RowOwners(list(prepared.features(sizes.counts).values()), ranks)
        self._sampling = _Sampling(sampler, owners, backend.compiles_every_shape)
        self._features: ShardedRows | None = None

    def wrap_collate(self, collate: Collate) -> Collate:
        return _Collate(collate, self._sampling)

    def connect(self, world: World) -> None:
        settings, backend, self._world = self._prepared.settings, self._backend, world
        key = self._prepared.folder, settings.feature_dtype
        if (features := _FEATURES.get(key)) is None:  # This is the first of the run's stages.
            if settings.compile is not False and isinstance(error := library(), str):
                world.note(fallback_warning("neighbours are sampled with NumPy, which is slower", error))
            row_bytes = self._sizes.counts.features * self._dtype.itemsize
            on_host = backend if settings.feature_memory == "host" else None
            features = _FEATURES[key] = ShardedRows(self._sampling.owners, row_bytes, world, backend.device, on_host)
        self._features = features
        for growth in self._sizes.warmed_growths(self._batch_size):
            batch = self._batch_without_edges(growth)
            self._fetch(batch, growth, _width([batch]))()
        backend.synchronize()

    def start(self) -> None:
        assert self._features
        if not self._features.loaded:
            self._features.load()
            files = self._prepared.edge_files(self._sizes.counts)
            read_into_page_cache([*files, self._prepared.seeds / TRAIN, self._prepared.seeds / VALIDATION], self._world)
            self._backend.synchronize()

    def process(self, steps: Iterator[list[Batch]], ahead: int) -> Iterator[list[Batch]]:
        """Each step's features take gigabytes, so the host may queue only three. An evaluation would queue all."""
        under_way: deque[list[Callable[[], Batch]]] = deque()
        queued = self._backend.timestamp()
        for step in steps:
            earlier, queued = queued, self._backend.timestamp()
            self._backend.wait_until(earlier)
            under_way.append(self._fetch_step(step))
            if len(under_way) > 1:
                yield [finish() for finish in under_way.popleft()]
        if under_way:
            yield [finish() for finish in under_way.popleft()]

    def _fetch_step(self, step: list[Batch]) -> list[Callable[[], Batch]]:
        """All micro-batches of all ranks take the shapes of the largest, since one CUDA graph holds them all."""
        growths = [int(batch["growth"].numpy()) for batch in step]
        self._enlarged += sum(map(bool, growths))
        growth, width = self._world.host_max([max(growths), _width(step)])
        if growth:
            pairs = zip(step, growths, strict=True)
            step = [batch if own == growth else self._sampling.sampled(batch, growth) for batch, own in pairs]
            [width] = self._world.host_max([_width(step)])  # The requests are padded anew.
        return [self._fetch(batch, growth, width) for batch in step]

    def _fetch(self, batch: Batch, growth: int, width: int) -> Callable[[], Batch]:
        features = self._features
        assert features
        shapes, device = self._sizes.shapes(self._batch_size, growth), self._backend.device

        def work() -> Batch:
            rows = features.fetch(batch, width).view(self._dtype)
            fields = {name: batch[name].to(device, non_blocking=True) for name in ("seeds", "labels", "real", "edges")}
            return shapes.unpack(fields.pop("edges"), rows) | fields

        return self._backend.beside_step(work)

    def _batch_without_edges(self, growth: int) -> Batch:
        shapes, size = self._sizes.shapes(self._batch_size, growth), self._batch_size
        nodes = {kind: np.full(sum(rows), -1, np.int32) for kind, rows in shapes.levels.items()}
        edges = torch.full([sum(shapes.slots)], -1, dtype=torch.int32)
        batch = self._sampling.routed(Subgraph(shapes, growth, nodes, edges, np.zeros(size, np.int32)))
        return all_real(batch | {"labels": torch.zeros(size, dtype=torch.int64)}, size)

    def log_values(self) -> dict[str, Any]:
        return {"sampler": "C" if self._sampling.sampler.in_c else "NumPy"}

    def counts(self) -> dict[str, int]:
        return {ENLARGED: self._enlarged}

    def summary(self, totals: dict[str, int]) -> str | None:
        if not totals[ENLARGED]:
            return None
        return f"{totals[ENLARGED]:,} sampled batch(es) needed larger shapes, which costs time and drops no edge"

    def close(self) -> None:
        if self._features:
            self._features.close()
            _FEATURES.pop((self._prepared.folder, self._prepared.settings.feature_dtype), None)
        self._features = None


def _width(step: list[Batch]) -> int:
    return max(batch["requests"].shape[1] for batch in step)
