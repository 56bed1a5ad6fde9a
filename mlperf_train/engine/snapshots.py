"""Save the weights that offline evaluation needs. Only rank 0 writes and reads them, so no other node must see them."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.data.conversion import require_space
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.host.durable import sync
from mlperf_train.host.writing import drafted
from mlperf_train.parallel.world import World
from mlperf_train.weights.save import write_tensors

_ADVICE = "CHECKPOINT_DIR chooses another folder."


def snapshot_path(folder: Path, step: int) -> Path:
    return folder / f"step_{step}.safetensors"


class Snapshots(AbstractContextManager["Snapshots"]):
    """Training pauses only for the copy to the host. Every rank makes the same calls."""

    def __init__(self, folder: Path, stepper: Stepper, backend: Backend, world: World) -> None:
        self._folder, self._stepper, self._backend, self._world = folder, stepper, backend, world
        self._buffers: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._writing: Future[None] | None = None

    def __exit__(self, *error: Any) -> None:
        self._thread.shutdown()

    def prepare(self, steps: list[int]) -> None:
        """Allocate the host's buffers, and check that the snapshots of these steps will fit."""
        self._copy_to_host()

        def check() -> None:
            count = sum(not snapshot_path(self._folder, step).exists() for step in steps)
            size = sum(each.nbytes for each in self._buffers.values())
            require_space(self._folder, count * size, f"to keep {count} checkpoint(s) for evaluation", _ADVICE)

        self._world.broadcast_from_rank0(check)

    def take(self, step: int) -> None:
        self.wait()
        self._copy_to_host()
        if self._world.rank == 0:
            self._writing = self._thread.submit(self._write, snapshot_path(self._folder, step))

    def wait(self) -> None:
        """Return once every snapshot so far is on the disk."""
        self._world.broadcast_from_rank0(lambda: self._writing and self._writing.result())

    def _copy_to_host(self) -> None:
        pinned = self._backend.pins_memory
        for name, tensor in self._stepper.whole_tensors():
            if self._world.rank == 0:
                if name not in self._buffers:
                    self._buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=pinned)
                self._buffers[name].copy_(tensor, non_blocking=pinned)
        self._backend.synchronize()

    def _write(self, path: Path) -> None:
        with drafted(path, _ADVICE) as draft:
            write_tensors(draft, self._buffers)
            sync(draft)
        sync(self._folder)
