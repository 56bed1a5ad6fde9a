"""Data parallelism for a model that contains `LocalModule`s."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.engine.steppers.held import Held, Piece
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.local_module import LocalModule
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.world import World


class LocalModulesStepper(DataParallelStepper):
    def __init__(self, benchmark: Benchmark, backend: Backend, world: World) -> None:
        super().__init__(benchmark, backend, world)
        self._local = {name: each for name, each in self.model.named_modules() if isinstance(each, LocalModule)}
        for module in self._local.values():
            module.place(world)
        self._wait_for_loading()
        # The warm-up cannot copy their weights, so this holds their rate at 0. It is a tensor for a CUDA graph's sake.
        self._learns = torch.ones((), device=backend.device)

    def _step(self, micro_batches: list[Batch], learning_rate: float | Tensor) -> list[Tensor]:
        results = super()._step(micro_batches, learning_rate)
        scale = 1 / self._world.size if self._replicated else 1.0  # The loss leaves that division to DDP.
        for module in self._local.values():
            module.update(scale, self._learns * learning_rate, self.optimizer.param_groups[0])
        self._backend.mark_step()
        return results

    @contextmanager
    def discard_updates(self) -> Iterator[None]:
        self._learns.fill_(0)
        with super().discard_updates():
            yield
        self._learns.fill_(1)
        for module in self._local.values():
            module.reset_optimizer()

    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from super().whole_tensors()
        for prefix, module in self._local.items():
            yield from ((f"{prefix}.{name}", tensor) for name, tensor in module.whole_tensors())

    def save(self, folder: Path) -> None:
        for name, module in self._local.items():  # These come first: a failure on rank 0 must not skip a collective.
            module.save(folder / name)
        super().save(folder)

    def held(self) -> list[Held]:
        return super().held() + [
            Held(f"{prefix}.{name}", shard, partial(_pieces, module, f"{prefix}.{name}"), Axis())
            for prefix, module in self._local.items()
            for name, shard in module.shards().items()
        ]


def _pieces(module: LocalModule, prefix: str, shard: Tensor) -> Iterator[Piece]:
    return (Piece(f"{prefix}.{name}", corner, values) for name, corner, values in module.blocks(shard))
