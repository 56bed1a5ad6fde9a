"""Let training go on while the hosts compute a metric, as the rules allow. The run stops when the result arrives."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.engine.blocks import Blocks
from mlperf_train.engine.job import Job
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.host.worker import Worker
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.interface.metric import HostMetric
from mlperf_train.mllog.run_log import RunLog
from mlperf_train.parallel.world import World


def can_overlap(benchmark: Benchmark, backend: Backend) -> bool:
    """On a CPU, the metric would take its cores from training. NUM_WORKERS=0 asks for no other process."""
    return benchmark.has_host_metric and not backend.is_the_host and benchmark.settings.num_workers != 0


class OverlappedEvaluation(AbstractContextManager["OverlappedEvaluation"]):
    """Every rank makes the same calls. `step` is that of the evaluation whose result is awaited, if there is one."""

    def __init__(self, world: World, keeps_weights: bool) -> None:
        self.step: int | None = None
        self._world, self._keeps_weights = world, keeps_weights
        self._weights: dict[str, Tensor] = {}
        self._worker = Worker("the process that computes the metric")

    def __exit__(self, *error: Any) -> None:
        self._worker.__exit__(*error)

    def start(self, stepper: Stepper, batches: Iterator[Batch], step: int) -> None:
        """Do the devices' part of an evaluation."""
        assert isinstance(stepper, DataParallelStepper)
        metric = stepper.collect(batches)
        assert isinstance(metric, HostMetric)
        self._worker.start(metric.host_work(self._world))
        self.step, self._combine, self._model = step, type(metric).combine, stepper.model
        if self._keeps_weights:
            self._weights = {name: each.to("cpu", copy=True) for name, each in self._model.state_dict().items()}

    def is_ready(self) -> bool:
        """The answer is the same on all ranks, and waits for no device."""
        return not self._world.host_max([int(not self._worker.is_done())])[0]

    def result(self) -> float:
        self.step = None
        return self._combine(self._world.gather(self._worker.result()))

    def restore_weights(self) -> None:
        if self._keeps_weights:
            self._model.load_state_dict(self._weights)


class _Reached(Exception):
    """The result of an earlier evaluation has arrived, and meets the target."""


class OverlappedBlocks(Blocks):
    """Only the last evaluation is waited for."""

    def __init__(self, job: Job, log: RunLog, seed: int, first_step: int, observers: Sequence[Observer]) -> None:
        super().__init__(job, log, seed, first_step, observers)
        saves = bool(job.benchmark.settings.save_dir) and job.world.rank == 0
        self._pending = OverlappedEvaluation(job.world, keeps_weights=saves)

    def __exit__(self, *error: Any) -> None:
        self._pending.__exit__(*error)

    def restore_weights(self) -> None:
        if self.step < self._job.spec.evaluation_steps[-1]:  # An overlapped evaluation has ended the run.
            self._pending.restore_weights()

    def _train(self, block_ends: list[int]) -> bool:
        try:
            return super()._train(block_ends)
        except _Reached:
            return True

    def _evaluate(self, batches: Iterator[Batch]) -> bool:
        if self.step == self._job.spec.evaluation_steps[-1]:
            return super()._evaluate(batches)
        self._pending.start(self._stepper, batches, self.step)
        return False

    def _receive(self, wait: bool) -> None:
        """The result is logged at its own step. If it meets the target, the block ends here."""
        if (step := self._pending.step) is None or not (wait or self._pending.is_ready()):
            return
        quality, current = self._pending.result(), self.step
        if reached := self._reaches_target(quality):
            self._cut_block()
        self.step = step
        self._log_quality(quality)
        if reached:
            raise _Reached
        self.step = current
