"""One timed run, from `cache_clear` to `run_stop`.

The loaders get no requests until `run_start` is written, so no benchmark can read a sample before the clock starts.
"""

import math
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from mlperf_train.backends.base import Backend
from mlperf_train.data.datasets import seed_all
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import evaluation_requests, training_requests
from mlperf_train.data.verify import Fingerprint
from mlperf_train.engine.checkpoints.saver import Checkpoints, Saver
from mlperf_train.engine.checkpoints.sketch import StartingModel
from mlperf_train.engine.data_wait import DataWait, TimedBatches
from mlperf_train.engine.disclosure import disclosure
from mlperf_train.engine.energy import Recorder, total
from mlperf_train.engine.feed import Feed
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.overlapped import OverlappedEvaluation, can_overlap
from mlperf_train.engine.ranks import EngineRanks
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.engine.snapshots import Snapshots
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.engine.steppers.mean import NO_LOSS
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.host.page_cache import clear_page_cache
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.mllog.run_log import Cause, RunLog
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World
from mlperf_train.rules.facts import UNCOUNTED_STEPS


class Diverged(Exception):
    """The loss or the metric is not a finite number."""


class _Reached(Exception):
    """The result of an earlier evaluation has arrived, and meets the target."""


@dataclass(frozen=True)
class Job:
    """The objects that all runs of one command share."""

    benchmark: Benchmark
    spec: RunSpec
    fingerprint: Fingerprint
    config_filename: str
    backend: Backend
    world: World
    mesh: Mesh = field(default_factory=Mesh)


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    quality: float
    stepper: Stepper
    waits: list[DataWait]  # Indexed by rank.
    stage: DeviceStage
    stage_totals: dict[str, int]


class TimedRun:
    def __init__(
        self,
        job: Job,
        seed: int,
        logdir: Path,
        index: int,
        observers: Sequence[Observer] = (),
        checkpoints: Checkpoints | None = None,
        snapshot_folder: Path | None = None,
    ) -> None:
        """With `snapshot_folder`, the run saves its weights in place of each evaluation, and its log stays open."""
        self._snapshot_folder = snapshot_folder
        self._snapshots: Snapshots | None = None
        self._job, self._seed, self._logdir, self._index, self._observers = job, seed, logdir, index, observers
        self._checkpoints, self._training_seconds = checkpoints, 0.0
        self._step = self._first_step = checkpoints.first_step if checkpoints else 0
        self._saver: Saver | None = None
        self._overlaps = job.spec.target is not None and can_overlap(job.benchmark, job.backend)
        self._overlapped: OverlappedEvaluation | None = None
        self._quality = math.nan

    @property
    def clock_started(self) -> bool:
        return hasattr(self, "_log") and self._log.started

    def execute(self) -> Outcome:
        # The log records a failure first, since shutting down the loaders takes time.
        with ExitStack() as resources, self._new_log() as self._log:
            return self._execute(resources)

    def _new_log(self) -> RunLog:
        job, spec, settings = self._job, self._job.spec, self._job.benchmark.settings
        submission = {
            "org": settings.mlperf_submitter,
            "platform": settings.dgxsystem,
            "status": settings.mlperf_status,
        }
        log = RunLog(
            self._logdir,
            index=self._index,
            name=spec.name,
            metric=spec.facts.metric,
            target=spec.target,
            higher_is_better=spec.facts.higher_is_better,
            runs=spec.facts.runs,
            global_batch_size=job.benchmark.batching.global_size,
            submission=submission | {"division": spec.division},
            cache_clear=self._clear_caches(),
            ranks=EngineRanks(job.backend, job.world),
            overlaps=self._overlaps,
        )
        log.position = self._position
        return log

    def _execute(self, resources: ExitStack) -> Outcome:
        job, log = self._job, self._log
        benchmark, backend, world = job.benchmark, job.backend, job.world
        self._log_setup()
        samples, cores = benchmark.training_split(self._seed), world.placement.cores
        training = resources.enter_context(Feed(benchmark, backend, samples, cores, training=True))
        held_out = resources.enter_context(Feed(benchmark, backend, benchmark.inputs.evaluation, cores, training=False))
        if self._overlaps:
            saves = bool(benchmark.settings.save_dir) and world.rank == 0
            self._overlapped = resources.enter_context(OverlappedEvaluation(world, keeps_weights=saves))
        for feed in (training, held_out):
            feed.stage.connect(world)
        log.write("data_loader", {"workers": training.workers, **training.stage.log_values()})
        order = benchmark.order(len(samples), self._seed)
        backend.kernels.matmuls.reset()  # An earlier run may have switched its precision.
        stepper = build_stepper(benchmark, backend, world, job.mesh, _derived_seed(self._seed))
        if self._checkpoints:
            saver = Saver(
                self._checkpoints, stepper, backend, world, job.mesh.layout, StartingModel(benchmark, stepper)
            )
            self._saver = resources.enter_context(saver)
        warm_up(benchmark, stepper, backend, evaluates=not self._snapshot_folder)
        if self._snapshot_folder:
            self._snapshots = resources.enter_context(Snapshots(self._snapshot_folder, stepper, backend, world))
            self._snapshots.prepare(job.spec.evaluation_steps)
        self._all_gather(0)  # Warm up this collective before timing starts.
        self._seed_generators()
        if self._saver:
            self._restore(self._saver)
        recorder = resources.enter_context(closing(Recorder(backend))) if benchmark.settings.energy else None
        for observer in self._observers:
            resources.enter_context(observer)
        self._start_clock()
        if recorder:
            recorder.start()
        for feed in (training, held_out):
            feed.stage.start()

        last_step = job.spec.evaluation_steps[-1]
        requests = training_requests(order, benchmark.batching, job.mesh.replica, last_step, self._first_step)
        batches = TimedBatches(training.load(requests), backend)
        try:
            succeeded, overshot = self._train(stepper, batches, held_out), False
        except _Reached:
            succeeded = overshot = True
            self._training_seconds += time.perf_counter() - self._block_began
        totals = self._log_counts(training.stage, held_out.stage)
        if self._snapshots:
            self._snapshots.wait()
            log.hand_over()
        elif succeeded:
            log.write("run_stop", status="success")
        else:
            log.abort(Cause.TARGET_MISSED, "target missed")
        if recorder:
            self._log_energy(recorder)
        if self._overlapped and overshot:
            self._overlapped.restore_weights()
        waited = (seconds / self._training_seconds for seconds in (batches.seconds_waited(), batches.first_wait or 0))
        own = DataWait(socket.gethostname(), cores, training.workers, self._training_seconds, *waited)
        return Outcome(succeeded, self._quality, stepper, world.gather(own), training.stage, totals)

    def _seed_generators(self) -> None:
        """Each rank draws its own dropout masks. One that resumes on another layout must not repeat the first ones."""
        seed = _derived_seed(self._seed, self._job.world.rank, *filter(None, [self._first_step]))
        seed_all(seed)
        torch.manual_seed(seed)

    def _restore(self, saver: Saver) -> None:
        matmuls = self._job.backend.kernels.matmuls
        if matmuls.switch_step and matmuls.switch_step < self._first_step:
            matmuls.switch()
        saver.prepare()

    def _start_clock(self) -> None:
        if not (plan := self._checkpoints) or plan.started_ms is None:
            self._log.start()
        else:
            self._log.resume(self._first_step, plan.latest.manifest.time_ms if plan.latest else plan.started_ms)

    def _log_setup(self) -> None:
        job, log, fingerprint = self._job, self._log, self._job.fingerprint
        if job.world.rank == 0:  # The other ranks have no log, and need not read the weights for their digest.
            for key, value in disclosure(job.benchmark, job.spec, job.backend, job.config_filename).items():
                log.write(key, value)
        log.write("seed", self._seed)
        log.write("data_fingerprint", fingerprint.digest, verified=fingerprint.verified, listing=fingerprint.listing)
        log.write("verified_files", job.spec.verified.summary)

    def _clear_caches(self) -> list[str | None]:
        """Return the method that each node used, once all have finished, or [None] if CLEAR_CACHES is off."""
        benchmark, world, methods = self._job.benchmark, self._job.world, []
        if not benchmark.settings.clear_caches:
            return [None]
        if world.placement.local_rank == 0:
            shards = benchmark.inputs.train.shards + benchmark.inputs.evaluation.shards
            files = (file for shard in shards for file in shard.files())
            methods = [clear_page_cache(chain(files, benchmark.cached_files()))]
        return [method for of_rank in world.gather(methods) for method in of_rank]

    def _train(self, stepper: Stepper, batches: TimedBatches, held_out: Feed) -> bool:
        """Train to the target, or without one to the last step, and return whether it got there."""
        benchmark, spec, replica = self._job.benchmark, self._job.spec, self._job.mesh.replica
        # A checkpoint is taken just before a step, and so after any evaluation at its own.
        for block_end in (each for each in spec.evaluation_steps if each > self._first_step):
            if self._snapshots:
                self._train_block(stepper, batches, block_end)
                self._snapshots.take(block_end)
                continue
            seed = _derived_seed(self._seed, 0, 0, block_end) if benchmark.evaluates_with_seeds else None
            requests = evaluation_requests(len(benchmark.inputs.evaluation), benchmark.batching, replica, seed)
            steps = held_out.load(requests)
            if spec.target is None and self._step < UNCOUNTED_STEPS < block_end:
                self._train_block(stepper, batches, UNCOUNTED_STEPS)  # The scorer's throughput leaves this block out.
            self._train_block(stepper, batches, block_end)
            if self._evaluate(stepper, chain.from_iterable(steps)):
                return True
        return spec.target is None

    def _train_block(self, stepper: Stepper, batches: TimedBatches, block_end: int) -> None:
        benchmark, first_step, waited = self._job.benchmark, self._step, batches.seconds_waited()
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
        previous, matmuls = None, self._job.backend.kernels.matmuls
        while self._step < block_end:
            self._receive(wait=False)
            if saver := self._saver:
                self._poll(saver)
                if saver.is_due(self._step):
                    self._receive(wait=True)  # A run that resumes from here cannot evaluate an earlier step.
                    if previous:  # A run that has diverged ends here, and keeps its last checkpoint.
                        report(self._step, previous)
                    previous = None
                    if self._snapshots:  # A run that resumes from here cannot take the earlier ones again.
                        self._snapshots.wait()
                    saver.start(self._step)
                    self._poll(saver)
            if self._step == matmuls.switch_step:
                self._log.write("matmul_switch", matmuls.switch(), step=self._step)
            for observer in self._observers:
                observer.queueing(self._step)
            latest = self._job.backend.read_async(stepper.step(next(batches), benchmark.learning_rate(self._step)))
            if previous:
                report(self._step, previous)
            previous = latest
            self._step += 1
        report(self._step, latest)
        seconds = time.perf_counter() - began
        self._receive(wait=True)
        self._training_seconds += seconds
        fractions = self._all_gather((batches.seconds_waited() - waited) / seconds)
        statistics |= {"data_wait": round(max(fractions), 4), "data_wait_rank": fractions.index(max(fractions))}
        if stepper.gradient_norm is not None:
            statistics["gradient_norm"] = stepper.gradient_norm.item()
        self._log.write("tracked_stats", statistics, step=self._step)
        self._log.write("block_stop")

    def _poll(self, saver: Saver) -> None:
        if saved := saver.poll(self._step):
            seconds = {"pause_seconds": saved.pause_seconds, "write_seconds": saved.write_seconds}
            self._log.write("checkpoint_saved", saved.step, **seconds)

    def _evaluate(self, stepper: Stepper, batches: Iterator[Batch]) -> bool:
        """Return whether the target is known to be reached."""
        spec = self._job.spec
        self._log.write("eval_start")
        if self._overlapped and self._step < spec.evaluation_steps[-1]:
            self._overlapped.start(stepper, batches, self._step)
            return False
        self._log_quality(stepper.evaluate(batches)[spec.facts.metric])
        return self._reaches_target(self._quality)

    def _receive(self, wait: bool) -> None:
        """Log the result of an overlapped evaluation, at its own step. If it meets the target, the block ends here."""
        pending = self._overlapped
        if not pending or (step := pending.step) is None or not (wait or pending.is_ready()):
            return
        quality, current = pending.result(), self._step
        if reached := self._reaches_target(quality):
            self._log.write("block_stop")
        self._step = step
        self._log_quality(quality)
        if reached:
            raise _Reached
        self._step = current

    def _reaches_target(self, quality: float) -> bool:
        spec = self._job.spec
        return spec.target is not None and spec.facts.reached(quality, spec.target)

    def _log_quality(self, quality: float) -> None:
        self._quality = quality
        self._log.write("eval_accuracy", quality)
        self._log.write("eval_stop")
        for observer in self._observers:
            observer.evaluated(self._step, quality)
        if not math.isfinite(quality):
            self._diverged(f"the evaluation gives {quality} at step {self._step}")

    def _diverged(self, reason: str) -> NoReturn:
        self._log.abort(Cause.DIVERGED, reason)
        raise Diverged(reason)

    def _log_counts(self, training: DeviceStage, evaluation: DeviceStage) -> dict[str, int]:
        totals = {}
        for key, count in training.counts().items():
            totals[key] = round(sum(self._all_gather(count + evaluation.counts()[key])))
            self._log.write(key, totals[key])
        return totals

    def _log_energy(self, recorder: Recorder) -> None:
        """This follows `run_stop`, so that gathering from the ranks is not timed and cannot spoil the run."""
        joules, failure = total(self._job.world.gather(recorder.energy()))
        if self._checkpoints and self._checkpoints.started_ms is not None:
            joules, failure = None, "the run was interrupted, and only its last attempt was measured"
        self._log.write("device_energy", joules, unit="J", **({"reason": failure} if failure else {}))

    def _all_gather(self, own: float) -> list[float]:
        """Gather by one small all-reduce on the devices. `World.gather` would cost time on a thousand ranks."""
        world = self._job.world
        if world.size == 1:
            return [own]
        slots = np.zeros(world.size, np.float32)
        slots[world.rank] = own
        return world.all_reduce(self._job.backend.upload({"slots": torch.from_numpy(slots)})["slots"]).tolist()

    def _position(self) -> dict[str, float]:
        """Return both measures of progress, because rulesets differ in which one they require."""
        benchmark = self._job.benchmark
        return {
            "epoch_num": benchmark.epoch_num(self._step),
            "samples_count": self._step * benchmark.batching.global_size,
        }


def _derived_seed(seed: int, *stream: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(0, *stream)).generate_state(1)[0])
