"""One run, from `cache_clear` to `run_stop`. Only this file writes markers.

The loaders are given nothing to read until `run_start` is written, so no benchmark can touch a sample off the clock.
"""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch

from mlperf_train.backends.base import Backend
from mlperf_train.data.loader import Batch
from mlperf_train.data.order import Shuffle, evaluation_requests, training_requests
from mlperf_train.data.verify import Fingerprint
from mlperf_train.engine.data_wait import RankInput, TimedBatches
from mlperf_train.engine.disclosure import disclosure
from mlperf_train.engine.energy import Recorder, recording, total
from mlperf_train.engine.feed import Feed
from mlperf_train.engine.progress import Progress
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.build import build_stepper
from mlperf_train.engine.steppers.mean import NO_LOSS
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.errors import first_line
from mlperf_train.host.page_cache import clear_page_cache
from mlperf_train.host.signals import on_stop_signal
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.mllog.writer import LogWriter
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World
from mlperf_train.rules.facts import UNCOUNTED_STEPS


class Diverged(Exception):
    """The loss or the metric is not a finite number."""


@dataclass(frozen=True)
class Job:
    """What all runs of one command share."""

    benchmark: Benchmark[Any, Any]
    plan: RunSpec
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
    inputs: list[RankInput]
    host_fallbacks: int  # Of all ranks.


class TimedRun:
    def __init__(self, job: Job, seed: int, log: LogWriter, progress: Progress) -> None:
        self._job, self._seed, self._log, self._progress = job, seed, log, progress
        self._step, self._training_seconds = 0, 0.0
        self.clock_started = False

    def execute(self) -> Outcome:
        """However the run ends, short of SIGKILL, its log gets a `run_stop`."""
        with ExitStack() as resources:
            resources.enter_context(on_stop_signal(self._abort))
            try:
                return self._execute(resources)
            except BaseException as error:
                self._abort(error)
                raise

    def _execute(self, resources: ExitStack) -> Outcome:
        job, log = self._job, self._log
        benchmark, rank, replica = job.benchmark, job.world.rank, job.mesh.replica
        for node, method in enumerate(self._clear_caches()):
            log.write("cache_clear", method is not None, node=node, **({"method": method} if method else {}))
        log.write("init_start")
        if rank == 0:  # The others have no log, and need not read the weights for their digest.
            for key, value in disclosure(benchmark, job.plan, job.backend, job.config_filename).items():
                log.write(key, value)
        log.write("seed", self._seed)
        fingerprint = job.fingerprint
        log.write("data_fingerprint", fingerprint.digest, verified=fingerprint.verified, listing=fingerprint.listing)

        benchmark.adapt_to_kernels(job.backend.kernels)
        samples = benchmark.training_split(self._seed)
        cores = job.world.placement.cores
        training = resources.enter_context(Feed(benchmark, job.backend, samples, cores, training=True))
        evaluation = resources.enter_context(
            Feed(benchmark, job.backend, benchmark.inputs.evaluation, cores, training=False)
        )
        decoder = {"decoder": benchmark.images.decoder} if benchmark.images else {}
        log.write("data_loader", {"workers": training.workers, **decoder})
        shuffle = Shuffle(len(samples), benchmark.shuffle_run, self._seed)
        torch.manual_seed(_derived_seed(self._seed))  # The same weights on every rank.
        stepper = build_stepper(benchmark, job.backend, job.world, job.mesh)
        warm_up(benchmark, stepper, job.backend)
        self._of_each_rank(0)  # Nor may this exchange be new on the clock.
        torch.manual_seed(_derived_seed(self._seed, rank))  # Its own dropout on each.
        recorder = resources.enter_context(recording(job.backend)) if benchmark.settings.energy else None
        job.backend.synchronize()
        job.world.barrier()
        log.write("init_stop")
        if recorder:
            recorder.start()
        log.write("run_start")
        self.clock_started = True
        job.world.barrier()  # No rank opens the data before the marker is written.

        resources.enter_context(self._progress)
        requests = training_requests(shuffle, benchmark.batching, replica, job.plan.evaluation_steps[-1])
        batches = TimedBatches(training.load(requests), job.backend)
        succeeded, quality = self._train(stepper, batches, evaluation)
        fallbacks = 0
        if benchmark.images:
            fallbacks = round(sum(self._of_each_rank(training.host_fallbacks + evaluation.host_fallbacks)))
            log.write("host_fallbacks", fallbacks)
        ending = {"status": "success"} if succeeded else {"status": "aborted", "reason": "target missed"}
        log.write("run_stop", **ending, **self._position())
        if recorder:
            self._log_energy(recorder)
        shares = (seconds / self._training_seconds for seconds in (batches.seconds_waited(), batches.first_wait or 0))
        own = RankInput(socket.gethostname(), cores, training.workers, self._training_seconds, *shares)
        inputs = job.world.gather(own)
        return Outcome(succeeded, quality, stepper, inputs, fallbacks)

    def _train(self, stepper: Stepper, batches: TimedBatches, evaluation: Feed) -> tuple[bool, float]:
        """To the target, or without one to the last step. Whether it got there, and the last quality."""
        benchmark, plan, replica = self._job.benchmark, self._job.plan, self._job.mesh.replica
        for block_end in plan.evaluation_steps:
            held_out = evaluation.load(
                evaluation_requests(len(benchmark.inputs.evaluation), benchmark.batching, replica)
            )
            if plan.target is None and self._step < UNCOUNTED_STEPS < block_end:  # Throughput counts from a marker.
                self._train_block(stepper, batches, UNCOUNTED_STEPS)
            self._train_block(stepper, batches, block_end)
            quality = self._evaluate(stepper, chain.from_iterable(held_out))
            if plan.target is not None and plan.facts.reached(quality, plan.target):
                return True, quality
        return plan.target is None, quality

    def _log_energy(self, recorder: Recorder) -> None:
        """After `run_stop`, so that the sum over the ranks is off the clock and cannot cost the run."""
        recorder.stop()
        joules, fault = total(self._job.world.gather(recorder.energy()))
        self._log.write("device_energy", joules, unit="J", **({"reason": fault} if fault else {}))

    def _clear_caches(self) -> list[str | None]:
        """How each node's were cleared, once all are. A single None if that was not asked for."""
        benchmark, world, methods = self._job.benchmark, self._job.world, []
        if not benchmark.settings.clear_caches:
            return [None]
        if world.placement.local_rank == 0:
            shards = benchmark.inputs.train.shards + benchmark.inputs.evaluation.shards
            methods = [clear_page_cache([file for shard in shards for file in shard.files()] + benchmark.copies())]
        return [method for of_rank in world.gather(methods) for method in of_rank]

    def _train_block(self, stepper: Stepper, batches: TimedBatches, block_end: int) -> None:
        benchmark, first_step, waited = self._job.benchmark, self._step, batches.seconds_waited()
        self._log.write("block_start", **self._position())
        began = time.perf_counter()

        statistics: dict[str, float] = {}

        def report(step: int, read_loss: Callable[[], float]) -> None:
            loss = read_loss()
            if not math.isfinite(loss):
                raise Diverged(f"the loss is {loss} at step {step}")
            rate = (step - first_step) * benchmark.batching.global_size / (time.perf_counter() - began)
            if loss != NO_LOSS:
                self._progress.trained(step, loss, rate)
                statistics["train_loss"] = loss
            statistics["throughput"] = rate

        # A step's loss is read only once the next step is queued, so the device never waits for the host.
        previous = None
        while self._step < block_end:
            latest = self._job.backend.read_later(stepper.step(next(batches), benchmark.learning_rate(self._step)))
            if previous:
                report(self._step, previous)
            previous = latest
            self._step += 1
        report(self._step, latest)
        seconds = time.perf_counter() - began
        self._training_seconds += seconds
        shares = self._of_each_rank((batches.seconds_waited() - waited) / seconds)
        statistics |= {"data_wait": round(max(shares), 4), "data_wait_rank": shares.index(max(shares))}
        if stepper.gradient_norm is not None:
            statistics["gradient_norm"] = stepper.gradient_norm.item()
        self._log.write("tracked_stats", statistics, step=self._step, **self._position())
        self._log.write("block_stop", **self._position())

    def _of_each_rank(self, own: float) -> list[float]:
        """By one small sum on the devices. The hosts' gather would show on the clock of a thousand ranks."""
        world = self._job.world
        if world.size == 1:
            return [own]
        slots = np.zeros(world.size, np.float32)
        slots[world.rank] = own
        return world.all_reduce(self._job.backend.upload({"slots": torch.from_numpy(slots)})["slots"]).tolist()

    def _evaluate(self, stepper: Stepper, batches: Iterator[Batch]) -> float:
        self._log.write("eval_start", **self._position())
        quality = stepper.evaluate(batches).item()
        self._log.write("eval_accuracy", quality, **self._position())
        self._log.write("eval_stop", **self._position())
        self._progress.evaluated(quality)
        if not math.isfinite(quality):
            raise Diverged(f"the evaluation gives {quality} at step {self._step}")
        return quality

    def _abort(self, cause: BaseException) -> None:
        self._log.write("run_stop", status="aborted", reason=first_line(cause), **self._position())

    def _position(self) -> dict[str, float]:
        """Rulesets differ in which of the two they ask for."""
        benchmark = self._job.benchmark
        return {
            "epoch_num": benchmark.epoch_num(self._step),
            "samples_count": self._step * benchmark.batching.global_size,
        }


def _derived_seed(seed: int, *stream: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(0, *stream)).generate_state(1)[0])
