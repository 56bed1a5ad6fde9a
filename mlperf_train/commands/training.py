"""Train one of a command's runs on the clock, and tell the user how it ended."""

import shlex
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mlperf_train.commands.input_advice import input_advice
from mlperf_train.commands.observers import observers_of
from mlperf_train.commands.outputs import RunFiles
from mlperf_train.commands.resuming import Start, first_interval
from mlperf_train.config.registry import address_of
from mlperf_train.engine.blocks import Diverged
from mlperf_train.engine.checkpoints.saver import Checkpoints
from mlperf_train.engine.checkpoints.store import latest_checkpoint
from mlperf_train.engine.explain import explained
from mlperf_train.engine.job import Job
from mlperf_train.engine.run import Outcome, TimedRun
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.errors import InputError, note
from mlperf_train.host.signals import Stopped


def train(job: Job, start: Start, label: str, trace: Path | None, snapshots: Path | None = None) -> Outcome | None:
    """Return None if the run diverges. `snapshots` is the folder for a benchmark that is evaluated offline."""
    spec, world, files = job.spec, job.world, start.files
    checkpoints, is_new = _checkpoints(job, start), start.started_ms is None
    if checkpoints and not is_new:
        world.note(f"{label}: resuming from step {checkpoints.first_step:,}, in {files.log}")
    observers = observers_of(job, label, files, trace)
    timed_run = TimedRun(job, start.seed, files.log.parent, files.index, observers, checkpoints, snapshots)
    try:
        with explained(job.benchmark, job.backend, world):
            outcome = timed_run.execute()
    except Diverged as fault:
        world.note(f"{label}: aborted, because {fault}")
        return None
    except (InputError, OSError):
        if is_new and not timed_run.clock_started and world.rank == 0:
            files.discard()  # Nothing was timed, so the set must not count a failed run.
        raise
    except Stopped:
        if world.rank == 0 and not files.log.stat().st_size:  # The signal came while the caches were cleared.
            files.discard()
        raise
    if world.rank == 0:
        for message in (_input_advice(job, outcome, files), outcome.stage.summary(outcome.stage_totals)):
            if message:
                note(f"{label}: {message}")
    if not (outcome.succeeded or snapshots):
        world.note(f"{label}: aborted, because {spec.facts.metric} {outcome.quality:.4f} misses {spec.target:g}")
    return outcome


def train_again(job: Job, start: Start, label: str) -> Stepper:
    """Regain the weights of a run that was killed before it had saved them. Its own log stays as it is."""
    checkpoints = _checkpoints(job, start)
    assert start.stop and checkpoints
    last = start.stop.metadata["samples_count"] // job.benchmark.batching.global_size
    job.world.note(f"{label}: its weights were not saved, so steps {checkpoints.first_step:,} to {last:,} run again")
    spec = replace(job.spec, target=None, evaluation_steps=[at for at in job.spec.evaluation_steps if at <= last])
    with TemporaryDirectory() as scratch, explained(job.benchmark, job.backend, job.world):
        try:
            return TimedRun(replace(job, spec=spec), start.seed, Path(scratch), 0, (), checkpoints).execute().stepper
        except Diverged as fault:
            raise InputError(f"the weights of {start.files.log} cannot be regained, because {fault}") from None


def _checkpoints(job: Job, start: Start) -> Checkpoints | None:
    if not start.folder:
        return None
    latest, files = latest_checkpoint(start.folder, job.world), (start.files.log, start.files.config)
    every = job.benchmark.settings.checkpoint_every
    return Checkpoints(start.folder, every or first_interval(job), latest, start.started_ms, files, may_grow=not every)


def _input_advice(job: Job, outcome: Outcome, files: RunFiles) -> str | None:
    settings = job.benchmark.settings
    command = ["mlperf-train", "bench", address_of(settings.family), "--config", str(files.config), "--part", "input"]
    command += ["--set", "DGXNNODES=1"] * (settings.dgxnnodes > 1)
    cached, official = bool(job.benchmark.cached_files()), job.spec.tier == "official"
    return input_advice(outcome.waits, outcome.stage.advice(), settings.datadir, cached, shlex.join(command), official)
