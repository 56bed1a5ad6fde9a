"""Save the weights that offline evaluation needs. Only rank 0 writes and reads them, so no other node must see them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from mlperf_train.data.conversion import require_space
from mlperf_train.engine.blocks import Blocks
from mlperf_train.engine.checkpoints.saver import Saver
from mlperf_train.engine.job import Job
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.host.durable import sync
from mlperf_train.host.writing import drafted
from mlperf_train.mllog.run_log import RunLog
from mlperf_train.weights.save import write_tensors

_ADVICE = "CHECKPOINT_DIR chooses another folder."


def snapshot_path(folder: Path, step: int) -> Path:
    return folder / f"step_{step}.safetensors"


class _DivergedLate(Exception):
    """The loss is not finite, but an earlier snapshot may still pass."""


class SnapshotBlocks(Blocks):
    """Each block ends with a snapshot, and the log stays open. Training pauses only for the copy to the host."""

    def __init__(
        self, job: Job, log: RunLog, seed: int, first_step: int, observers: Sequence[Observer], folder: Path
    ) -> None:
        super().__init__(job, log, seed, first_step, observers)
        self._folder, self._backend, self._world = folder, job.backend, job.world
        self._buffers: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._writing: Future[None] | None = None

    def __exit__(self, *error: Any) -> None:
        self._thread.shutdown()

    def prepare(self, stepper: Stepper) -> None:
        """Also allocate the host's buffers, and check that all snapshots will fit."""
        warm_up(self._job.benchmark, stepper, self._backend, evaluates=False)
        self._copy_to_host(stepper)

        def check() -> None:
            count = sum(not snapshot_path(self._folder, step).exists() for step in self._job.spec.evaluation_steps)
            size = sum(each.nbytes for each in self._buffers.values())
            require_space(self._folder, count * size, f"to keep {count} checkpoint(s) for evaluation", _ADVICE)

        self._world.broadcast_from_rank0(check)

    def stop(self, succeeded: bool) -> None:
        self._wait_for_the_disk()
        self._log.hand_over()

    def _train(self, block_ends: list[int]) -> bool:
        with suppress(_DivergedLate):
            for block_end in block_ends:
                self._train_block(block_end)
                self._wait_for_the_disk()
                self._copy_to_host(self._stepper)
                if self._world.rank == 0:
                    self._writing = self._thread.submit(self._write, snapshot_path(self._folder, block_end))
        return False  # Only the evaluation can tell.

    def _start_checkpoint(self, saver: Saver) -> None:
        self._wait_for_the_disk()  # A run that resumes from here cannot take the earlier snapshots again.
        super()._start_checkpoint(saver)

    def _diverged(self, reason: str) -> NoReturn:
        if self.step <= self._job.spec.evaluation_steps[0]:
            super()._diverged(reason)
        self._cut_block(diverged=reason)
        raise _DivergedLate

    def _wait_for_the_disk(self) -> None:
        self._world.broadcast_from_rank0(lambda: self._writing and self._writing.result())

    def _copy_to_host(self, stepper: Stepper) -> None:
        pinned = self._backend.pins_memory
        for name, tensor in stepper.whole_tensors():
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
