"""Evaluate a trained run's snapshots off the clock, and end its log with the time of the first that passes."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from mlperf_train.data.order import evaluation_requests
from mlperf_train.engine.feed import Feed
from mlperf_train.engine.job import Job
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.snapshots import snapshot_path
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.engine.steppers.data_parallel import DataParallelStepper
from mlperf_train.errors import InputError, reading
from mlperf_train.host.writing import write_file
from mlperf_train.interface.metric import Metric
from mlperf_train.mllog.later_evaluations import LaterEvaluations, Timed, Trained, read_trained
from mlperf_train.mllog.run_log import Cause

_FEWEST_EVALUATIONS = 2  # MLCommons' checker asks for this many, even if the first checkpoint passes.


class Verdict(NamedTuple):
    succeeded: bool
    stepper: Stepper | None  # It holds the weights at `run_stop`, unless they have diverged.
    diverged: bool = False


class _Evaluator(DataParallelStepper):
    """A whole model on each rank, whatever the layout of training was."""

    def load(self, path: Path) -> None:
        stored: dict[str, Tensor] = {}

        def read() -> None:
            with reading(path):
                stored.update(load_file(path))

        self._world.broadcast_from_rank0(read)
        for name, weight in self.whole_tensors():
            if stored:
                weight.copy_(stored[name])
            if self._world.size > 1:
                torch.distributed.broadcast(weight, src=0)

    def _replicate(self) -> None:
        """It takes no step."""


def evaluate_offline(
    job: Job, snapshots: Path, log: Path, examples: Path, label: str, observers: Sequence[Observer] = ()
) -> Verdict:
    """Go through the checkpoints in order. Those that the log has results for are not evaluated again."""
    benchmark, world, facts = job.benchmark, job.world, job.spec.facts
    targets, batching = benchmark.settings.quality_targets, benchmark.batching
    trained = world.broadcast_from_rank0(partial(read_trained, log))
    timed, fault = _by_step(job, trained, log), trained.divergence and trained.divergence.reason
    with ExitStack() as resources:
        writer = resources.enter_context(closing(LaterEvaluations(None if world.rank or trained.has_ended else log)))
        split = benchmark.inputs.evaluation
        feed = resources.enter_context(Feed(benchmark, job.backend, split, world.placement.cores, training=False))
        for observer in observers:
            resources.enter_context(observer)
        evaluator, passed = _Evaluator(benchmark, job.backend, world), list[int]()

        def evaluate(step: int) -> None:
            evaluator.load(snapshot_path(snapshots, step))
            writer.evaluating(timed[step])
            batches = feed.load(evaluation_requests(len(split), batching, job.mesh.replica))
            metric = evaluator.collect(chain.from_iterable(batches))
            qualities = world.gather(metric.compute(world))[0]  # Ranks must agree, however their processors round.
            world.broadcast_from_rank0(partial(_save_examples, metric, examples / f"step_{step}"))
            writer.evaluated(timed[step], qualities)
            for observer in observers:
                observer.evaluated(step, qualities[facts.metric])

        for number, (step, checkpoint) in enumerate(timed.items(), start=1):
            if not checkpoint.qualities:
                evaluate(step)
            results = (f"{name} {value:.4f} (target {targets[name]:g})" for name, value in checkpoint.qualities.items())
            world.note(f"{label}  checkpoint {number}/{len(timed)}  step {step}  {'  '.join(results)}")
            passed += [step] * facts.all_reached(checkpoint.qualities, targets)
            if not all(map(math.isfinite, checkpoint.qualities.values())):
                fault = f"the evaluation gives no number at step {step}"
                break
            if passed and number >= _FEWEST_EVALUATIONS:
                break
        cause = None if passed else Cause.DIVERGED if fault else Cause.TARGET_MISSED
        writer.stop(timed[last := min(passed, default=step)], cause, fault or "target missed")
    if cause:
        world.note(f"{label}: aborted, because {fault or 'no checkpoint reaches all targets'}")
    elif fault:
        world.note(f"{label}: warning: {fault}, after the checkpoint that passed")
    if cause is Cause.DIVERGED or not benchmark.settings.save_dir:
        return Verdict(not cause, None, cause is Cause.DIVERGED)
    evaluator.load(snapshot_path(snapshots, last))
    return Verdict(not cause, evaluator)


def _by_step(job: Job, trained: Trained, log: Path) -> dict[int, Timed]:
    end = trained.divergence.samples if trained.divergence else math.inf
    size = job.benchmark.batching.global_size
    samples = {step: step * size for step in job.spec.evaluation_steps if step * size < end}
    if missing := [step for step, count in samples.items() if count not in trained.checkpoints]:
        raise InputError(f"{log} has lost the block_stop of step {missing[0]}, which is that checkpoint's time")
    return {step: trained.checkpoints[count] for step, count in samples.items()}


def _save_examples(metric: Metric, stem: Path) -> None:
    for suffix, content in metric.examples().items():
        write_file(stem.with_suffix(suffix), content)
