"""One timed run, from `cache_clear` to `run_stop`.

The loaders get no requests until `run_start` is written, so no benchmark can read a sample before the clock starts.
"""

import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from mlperf_train.data.datasets import seed_all
from mlperf_train.data.device_stage import DeviceStage
from mlperf_train.data.order import training_requests
from mlperf_train.data.split import files_of
from mlperf_train.engine.blocks import Blocks
from mlperf_train.engine.checkpoints.saver import Checkpoints, Saver
from mlperf_train.engine.checkpoints.sketch import StartingModel
from mlperf_train.engine.data_wait import DataWait, TimedBatches
from mlperf_train.engine.disclosure import disclosure
from mlperf_train.engine.energy import Recorder, total
from mlperf_train.engine.feed import Feed
from mlperf_train.engine.job import Job, derived_seed
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.overlapped import OverlappedBlocks, can_overlap
from mlperf_train.engine.ranks import EngineRanks
from mlperf_train.engine.snapshots import SnapshotBlocks
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.host.page_cache import clear_page_cache
from mlperf_train.mllog.run_log import RunLog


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
        self._job, self._seed, self._logdir, self._index, self._observers = job, seed, logdir, index, observers
        self._checkpoints, self._snapshot_folder = checkpoints, snapshot_folder
        self._first_step = checkpoints.first_step if checkpoints else 0
        self._overlaps = job.spec.target is not None and can_overlap(job.benchmark, job.backend)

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
        log.position = partial(job.position, self._first_step)
        return log

    def _new_blocks(self) -> Blocks:
        run = self._job, self._log, self._seed, self._first_step, self._observers
        if self._snapshot_folder:
            return SnapshotBlocks(*run, self._snapshot_folder)
        return OverlappedBlocks(*run) if self._overlaps else Blocks(*run)

    def _execute(self, resources: ExitStack) -> Outcome:
        job, log = self._job, self._log
        benchmark, backend, world = job.benchmark, job.backend, job.world
        self._log_setup()
        samples, cores = benchmark.training_split(self._seed), world.placement.cores
        training = resources.enter_context(Feed(benchmark, backend, samples, cores, training=True))
        held_out = resources.enter_context(Feed(benchmark, backend, benchmark.inputs.evaluation, cores, training=False))
        blocks = resources.enter_context(self._new_blocks())  # It may fork, which is cheaper before the model exists.
        log.position = lambda: job.position(blocks.step)
        for feed in (training, held_out):
            feed.stage.connect(world)
        log.write("data_loader", {"workers": training.workers, **training.stage.log_values()})
        order = benchmark.order(len(samples), self._seed)
        backend.kernels.matmuls.reset()  # An earlier run may have switched its precision.
        stepper = build_stepper(benchmark, backend, world, job.mesh, derived_seed(self._seed))
        saver = None
        if self._checkpoints:
            model = StartingModel(benchmark, stepper)
            saver = resources.enter_context(Saver(self._checkpoints, stepper, backend, world, job.mesh.layout, model))
        blocks.prepare(stepper)
        job.all_gather(0)  # Warm up this collective before timing starts.
        self._seed_generators()
        if saver:
            self._restore(saver)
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
        succeeded = blocks.train(stepper, batches, held_out, saver)
        totals = self._log_counts(training.stage, held_out.stage)
        blocks.stop(succeeded)
        if recorder:
            self._log_energy(recorder)
        blocks.restore_weights()
        waited = (seconds / blocks.training_seconds for seconds in (batches.seconds_waited(), batches.first_wait or 0))
        own = DataWait(socket.gethostname(), cores, training.workers, blocks.training_seconds, *waited)
        return Outcome(succeeded, blocks.quality, stepper, world.gather(own), training.stage, totals)

    def _seed_generators(self) -> None:
        """Each rank draws its own dropout masks. One that resumes on another layout must not repeat the first ones."""
        seed = derived_seed(self._seed, self._job.world.rank, *filter(None, [self._first_step]))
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
            methods = [clear_page_cache(chain(files_of(shards), benchmark.cached_files()))]
        return [method for of_rank in world.gather(methods) for method in of_rank]

    def _log_counts(self, training: DeviceStage, evaluation: DeviceStage) -> dict[str, int]:
        totals = {}
        for key, count in training.counts().items():
            totals[key] = round(sum(self._job.all_gather(count + evaluation.counts()[key])))
            self._log.write(key, totals[key])
        return totals

    def _log_energy(self, recorder: Recorder) -> None:
        """This follows `run_stop`, so that gathering from the ranks is not timed and cannot spoil the run."""
        joules, failure = total(self._job.world.gather(recorder.energy()))
        if self._checkpoints and self._checkpoints.started_ms is not None:
            joules, failure = None, "the run was interrupted, and only its last attempt was measured"
        self._log.write("device_energy", joules, unit="J", **({"reason": failure} if failure else {}))
