"""Save checkpoints in the background, so that a kill never costs more than one interval of steps.

A checkpoint must be finished when training is one interval past the one before, and otherwise training waits. So each
save starts early: by twice the steps that writing has taken, and by half an interval at the most.

An interval that the user did not choose grows instead, since nothing else says how fast the steps and the disk are.
"""

import math
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.data.listing import listed
from mlperf_train.engine.checkpoints import store
from mlperf_train.engine.checkpoints.sketch import StartingModel, differing
from mlperf_train.engine.checkpoints.state import Restorer, State, collect
from mlperf_train.engine.checkpoints.store import Manifest, Receipt, Saved
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.errors import InputError, reading
from mlperf_train.host.durable import sync
from mlperf_train.host.writing import writing
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.world import World

_SECONDS_TO_APPEAR = 300  # On shared storage, another node's finished files may show late.
_SECONDS_AT_EXIT = 2
_WRITES_IN_A_GROWN_INTERVAL = 4  # A save starts two writes early, so the disk is then idle for half of the time.
_ADVICE = "The last checkpoint is unharmed, and the same command resumes from it"


@dataclass(frozen=True)
class Checkpoints:
    """Where a run saves, and from where it continues."""

    folder: Path
    every: int
    latest: Saved | None = None
    started_ms: int | None = None  # The time of the log's `run_start`, if an earlier attempt got that far.
    also_synced: tuple[Path, ...] = ()  # A checkpoint is of no use without these files.
    may_grow: bool = False  # Whether the interval grows where training would wait for the disk.

    @property
    def first_step(self) -> int:
        return self.latest.manifest.step if self.latest else 0


class Finished(NamedTuple):
    step: int
    pause_seconds: float
    write_seconds: float


@dataclass
class _Save:
    step: int
    deadline: int
    pause_seconds: float
    written: Future[None]
    published: Future[float | None] | None  # Rank 0 has it, until it has reported the save.


class Saver(AbstractContextManager["Saver"]):
    """Every rank makes the same calls at the same steps. The thread that writes takes part in no collective."""

    def __init__(
        self, plan: Checkpoints, stepper: Stepper, backend: Backend, world: World, layout: Layout, model: StartingModel
    ) -> None:
        self._plan, self._stepper, self._backend, self._world = plan, stepper, backend, world
        self._layout, self._model = asdict(layout), model
        self._attempt = world.broadcast_from_rank0(lambda: secrets.token_hex(4))
        self._last_good = plan.latest.path if plan.latest else None
        self._buffers: dict[str, Tensor] = {}
        self._thread, self._give_up_at = ThreadPoolExecutor(1, "checkpoint"), math.inf
        self._save: _Save | None = None
        self._every, self._reported_every, self._steps_to_write = plan.every, plan.every, 0
        self._schedule(plan.first_step, head_start=plan.every // 2)

    def prepare(self) -> None:
        """Load the latest checkpoint, and allocate the host's buffers. This follows the warm-up."""
        if saved := self._plan.latest:
            theirs, ours = saved.manifest.model, self._model.sketches
            if changed := sorted({*differing(theirs, ours), *(theirs.keys() ^ ours.keys())}):
                raise InputError(f"the model differs from that of {saved.path}, in {listed(changed)}")
            with reading(saved.path):
                same_layout = saved.manifest.layout == self._layout
                Restorer(saved, self._stepper, self._backend, self._world, same_layout).restore(self._model)
        self._copy_to_host(collect(self._stepper, self._backend, self._model))

    def __exit__(self, *error: Any) -> None:
        """Let a save in progress finish, as it can in the time that a scheduler allows after its signal."""
        if self._save:
            self._save.written.exception()
        self._give_up_at = time.monotonic() + _SECONDS_AT_EXIT
        self._thread.shutdown()
        if self._world.rank == 0 and self._plan.folder.is_dir():
            store.remove_checkpoints(self._plan.folder, drafts_only=True)

    def is_due(self, step: int) -> bool:
        return step == self._next

    def start(self, step: int) -> None:
        """Copy the state after `step` steps to the host, and start writing it."""
        began, state = time.perf_counter(), collect(self._stepper, self._backend, self._model)
        tensors, draft = self._copy_to_host(state), store.draft_path(self._plan.folder, step, self._attempt)
        manifest = Manifest(step, int(time.time() * 1000), self._layout, self._model.sketches, [])
        self._give_up_at, copied = math.inf, time.perf_counter()
        written = self._thread.submit(self._write, draft, tensors, state)
        published = None if self._world.rank else self._thread.submit(self._publish, draft, manifest, written, copied)
        self._save = _Save(step, self._deadline, copied - began, written, published)

    def poll(self, step: int) -> Finished | None:
        """Call this before each step. It waits if it must, and on rank 0 returns a save that has just finished."""
        if not (save := self._save):
            return None
        if step < save.deadline:
            if save.written.done():
                save.written.result()
            return self._report(save, step) if save.published and save.published.done() else None
        if self._plan.may_grow and self._world.host_max([int(not save.written.done())])[0]:
            self._grow_interval(save, step)
            return None
        began, finished = time.perf_counter(), None

        def head_start() -> int:
            nonlocal finished
            self._give_up_at = time.monotonic() + _SECONDS_TO_APPEAR
            if save.published:
                save.published.result()
                save.pause_seconds += time.perf_counter() - began
                finished = self._report(save, step)
            return min(2 * self._steps_to_write + 2, self._every // 2)

        save.written.result()
        self._world.barrier()  # It fails if a rank has, whose receipt rank 0 would wait for in vain.
        self._schedule(save.step, self._world.broadcast_from_rank0(head_start))
        self._save = None
        return finished

    def _grow_interval(self, save: _Save, step: int) -> None:
        """Each doubling is reported, so that a disk that hangs does not go unnoticed."""
        save.deadline += 1 + (step - save.step) // 4
        self._every = max(self._every, _WRITES_IN_A_GROWN_INTERVAL * (save.deadline - save.step))
        if self._every >= 2 * self._reported_every:
            self._reported_every = self._every
            self._world.note(
                f"the checkpoint of step {save.step:,} is still being written at step {step:,}, "
                f"so the interval between checkpoints grows to {self._every:,} steps"
            )

    def _schedule(self, last_saved: int, head_start: int) -> None:
        self._deadline = last_saved + self._every
        self._next = self._deadline - head_start

    def _report(self, save: _Save, step: int) -> Finished | None:
        assert save.published
        seconds, save.published = save.published.result(), None
        self._steps_to_write = max(self._steps_to_write, step - save.step)
        if seconds is None:
            self._world.note(f"warning: step {save.step} is not saved, since some weights are not finite")
            return None
        return Finished(save.step, round(save.pause_seconds, 6), round(seconds, 6))

    def _copy_to_host(self, state: State) -> dict[str, Tensor]:
        live = {store.piece_key(name, corner): values for name, corner, values in state.weights + state.moments}
        live |= {store.own_key(number): each for number, each in enumerate(state.own_tensors) if len(each)}
        kept, self._buffers = self._buffers, {}
        for key, tensor in live.items():
            buffer = kept.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._backend.pins_memory)
            self._buffers[key] = buffer.copy_(tensor, non_blocking=self._backend.pins_memory)
        self._backend.synchronize()
        return dict(self._buffers)

    def _write(self, draft: Path, tensors: dict[str, Tensor], state: State) -> None:
        # A step's loss comes from the weights before it, so a finite loss does not vouch for these.
        is_finite = all(tensors[store.piece_key(name, corner)].sum().isfinite() for name, corner, _ in state.weights)
        receipt = Receipt(
            state.names, [(name, corner) for name, corner, _ in state.weights + state.moments], is_finite, {}
        )
        with writing(f"a checkpoint in {self._plan.folder}", _ADVICE):
            if self._world.rank == 0:  # The disk never holds more than two.
                store.remove_checkpoints(self._plan.folder, self._last_good, draft)
            store.write_rank(draft, self._world.rank, tensors, state.own, receipt)

    def _publish(self, draft: Path, manifest: Manifest, written: Future[None], began: float) -> float | None:
        """Return the seconds that writing took, or None if the state was not worth keeping."""
        written.result()
        with writing(f"a checkpoint in {self._plan.folder}", _ADVICE):
            while not (receipts := store.read_receipts(draft, self._world.size)):
                if time.monotonic() > self._give_up_at:
                    raise InputError(f"rank 0 cannot see all that the other ranks wrote to {draft}")
                time.sleep(min(1, 0.001 + (time.perf_counter() - began) / 20))
            if not all(receipt.is_finite for receipt in receipts):
                return None
            for path in filter(Path.exists, self._plan.also_synced):
                sync(path)
            manifest.ranks = receipts
            self._last_good = store.publish(draft, manifest)
        return time.perf_counter() - began
