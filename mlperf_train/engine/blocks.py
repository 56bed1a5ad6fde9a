"""What a run does on the clock: train a block of steps and evaluate, until the target or the last step."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NoReturn

from mlperf_train.data.loader import Batch
from mlperf_train.data.order import evaluation_requests
from mlperf_train.engine.checkpoints.saver import Saver
from mlperf_train.engine.data_wait import TimedBatches
from mlperf_train.engine.feed import Feed
from mlperf_train.engine.job import Job, derived_seed
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.mean import NO_LOSS
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.mllog.run_log import Cause, RunLog
from mlperf_train.rules.facts import UNCOUNTED_STEPS


class Diverged(Exception):
    """The loss or the metric is not a finite number."""


class Blocks(AbstractContextManager["Blocks"]):
    """Training waits for each evaluation. The subclasses in overlapped.py and snapshots.py do not."""

    def __init__(self, job: Job, log: RunLog, seed: int, first_step: int, observers: Sequence[Observer]) -> None:
        self.step, self.quality, self.training_seconds = first_step, math.nan, 0.0
        self._job, self._log, self._seed, self._first_step, self._observers = job, log, seed, first_step, observers

    def __exit__(self, *error: Any) -> None:
        pass

    def prepare(self, stepper: Stepper) -> None:
        """Do what must not happen on the clock."""
        warm_up(self._job.benchmark, stepper, self._job.backend)

    def train(self, stepper: Stepper, batches: TimedBatches, held_out: Feed, saver: Saver | None) -> bool:
        """Train to the target, or without one to the last step, and return whether it got there."""
        self._stepper, self._batches, self._held_out, self._saver = stepper, batches, held_out, saver
        # A checkpoint is taken just before a step, and so after any evaluation at its own.
        return self._train([each for each in self._job.spec.evaluation_steps if each > self._first_step])

    def stop(self, succeeded: bool) -> None:
        if succeeded:
            self._log.write("run_stop", status="success")
        else:
            self._log.abort(Cause.TARGET_MISSED, "target missed")

    def restore_weights(self) -> None:
        """Undo any steps after the last evaluation, so that the saved weights have the logged quality."""

    def _train(self, block_ends: list[int]) -> bool:
        benchmark, spec, replica = self._job.benchmark, self._job.spec, self._job.mesh.replica
        for block_end in block_ends:
            seed = derived_seed(self._seed, 0, 0, block_end) if benchmark.evaluates_with_seeds else None
            requests = evaluation_requests(len(benchmark.inputs.evaluation), benchmark.batching, replica, seed)
            steps = self._held_out.load(requests)
            if spec.target is None and self.step < UNCOUNTED_STEPS < block_end:
                self._train_block(UNCOUNTED_STEPS)  # The scorer's throughput leaves this block out.
            self._train_block(block_end)
            self._log.write("eval_start")
            if self._evaluate(chain.from_iterable(steps)):
                return True
        return spec.target is None

    def _train_block(self, block_end: int) -> None:
        benchmark, first_step, waited = self._job.benchmark, self.step, self._batches.seconds_waited()
        if first_step > self._first_step:  # Starting the clock opened the first block.
            self._log.write("block_start")
        began = self._block_began = time.perf_counter()
        statistics: dict[str, float] = {}

        def report(step: int, read_loss: Callable[[], float]) -> None:
            loss = read_loss()
            if not math.isfinite(loss):
                self._receive(wait=True)
                self._diverged(f"the loss is {loss} at step {step}")
            rate = (step - first_step) * benchmark.batching.global_size / (time.perf_counter() - began)
            if loss != NO_LOSS:
                for observer in self._observers:
                    observer.trained(step, loss, benchmark.learning_rate(step - 1), rate)
                statistics["train_loss"] = loss
            statistics["throughput"] = rate

        # A step's loss is read only once the next step is queued, so the device never waits for the host.
        previous = None
        while self.step < block_end:
            self._receive(wait=False)
            if saver := self._saver:
                self._poll(saver)
                if saver.is_due(self.step):
                    self._receive(wait=True)  # A run that resumes from here cannot evaluate an earlier step.
                    if previous:  # A run that has diverged ends here, and keeps its last checkpoint.
                        report(self.step, previous)
                    previous = None
                    self._start_checkpoint(saver)
            latest = self._queue_step()
            if previous:
                report(self.step, previous)
            previous = latest
            self.step += 1
        report(self.step, latest)
        seconds = time.perf_counter() - began
        self._receive(wait=True)
        self.training_seconds += seconds
        fractions = self._job.all_gather((self._batches.seconds_waited() - waited) / seconds)
        statistics |= {"data_wait": round(max(fractions), 4), "data_wait_rank": fractions.index(max(fractions))}
        if self._stepper.gradient_norm is not None:
            statistics["gradient_norm"] = self._stepper.gradient_norm.item()
        self._log.write("tracked_stats", statistics, step=self.step)
        self._log.write("block_stop")

    def _queue_step(self) -> Callable[[], float]:
        """Return the function that waits for the step's loss."""
        backend, learning_rate = self._job.backend, self._job.benchmark.learning_rate(self.step)
        if self.step == backend.kernels.matmuls.switch_step:
            self._log.write("matmul_switch", backend.kernels.matmuls.switch(), step=self.step)
        for observer in self._observers:
            observer.queueing(self.step)
        return backend.read_async(self._stepper.step(next(self._batches), learning_rate))

    def _cut_block(self, **metadata: Any) -> None:
        """End the block before its last step."""
        self.training_seconds += time.perf_counter() - self._block_began
        self._log.write("block_stop", **metadata)

    def _start_checkpoint(self, saver: Saver) -> None:
        saver.start(self.step)
        self._poll(saver)

    def _poll(self, saver: Saver) -> None:
        if saved := saver.poll(self.step):
            seconds = {"pause_seconds": saved.pause_seconds, "write_seconds": saved.write_seconds}
            self._log.write("checkpoint_saved", saved.step, **seconds)

    def _evaluate(self, batches: Iterator[Batch]) -> bool:
        """Return whether the target is known to be reached."""
        self._log_quality(self._stepper.evaluate(batches)[self._job.spec.facts.metric])
        return self._reaches_target(self.quality)

    def _receive(self, wait: bool) -> None:
        """Log the result of an evaluation that training did not wait for."""

    def _reaches_target(self, quality: float) -> bool:
        spec = self._job.spec
        return spec.target is not None and spec.facts.reached(quality, spec.target)

    def _log_quality(self, quality: float) -> None:
        self.quality = quality
        self._log.write("eval_accuracy", quality)
        self._log.write("eval_stop")
        for observer in self._observers:
            observer.evaluated(self.step, quality)
        if not math.isfinite(quality):
            self._diverged(f"the evaluation gives {quality} at step {self.step}")

    def _diverged(self, reason: str) -> NoReturn:
        self._log.abort(Cause.DIVERGED, reason)
        raise Diverged(reason)
