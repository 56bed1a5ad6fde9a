"""Carry out `mlperf-train run` on one rank: set up once, then do each run."""

import gc
import os
import secrets
import shlex
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from mlperf_train.backends.select import open_rank
from mlperf_train.commands.input_advice import input_advice
from mlperf_train.commands.layout_check import require_sound_layout
from mlperf_train.commands.observers import observers_of
from mlperf_train.commands.outputs import RunFiles, check_save_dir, claim_run_files, open_logdir, place_weights
from mlperf_train.commands.prepare import Prepared, prepare
from mlperf_train.config.load import Config
from mlperf_train.config.registry import address_of
from mlperf_train.engine.energy import require_meters
from mlperf_train.engine.explain import explained
from mlperf_train.engine.run import Diverged, Job, Outcome, TimedRun
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.errors import InputError, note
from mlperf_train.host.signals import Stopped
from mlperf_train.host.writing import draft_in, writing
from mlperf_train.parallel.bandwidth import describe_bandwidth
from mlperf_train.parallel.placement import Placement
from mlperf_train.score.formats import as_json
from mlperf_train.score.sets import score_so_far
from mlperf_train.score.text import as_text
from mlperf_train.settings import Settings

_LATER_TRIAL = "MLPERF_TRAIN_LATER_TRIAL"  # run.sub sets it, so that a job times its network only once.


def run(config: Config, placement: Placement, wants_json: bool, trace: Path | None = None) -> int:
    """Do every run, print the score, and return the exit status."""
    settings = config.settings
    with open_rank(settings, placement) as (backend, world, mesh):
        if settings.energy:
            require_meters(backend, world)
        prepared = world.broadcast_from_rank0(lambda: _prepare(settings, mesh.layout.dp))
        job = Job(prepared.benchmark, prepared.spec, prepared.fingerprint, config.filename, backend, world, mesh)
        if settings.save_dir:
            world.broadcast_from_rank0(partial(check_save_dir, settings.save_dir))
        require_sound_layout(job.benchmark.settings, backend, world, mesh)
        logdir = world.broadcast_from_rank0(lambda: open_logdir(settings.logdir, job.spec.name))
        if world.rank == 0:
            _announce(job, logdir)
        if world.size > 1 and not os.environ.get(_LATER_TRIAL):
            with explained(job.benchmark, backend, world):
                world.note(
                    f"all-reduce: {describe_bandwidth('all-reduce', world, backend.device, backend.synchronize)}"
                )
        reached = [_run_one(job, number, logdir, trace) for number in range(settings.nexp)]
    if placement.rank == 0:
        sets = score_so_far(*logdir.glob("result_*.txt"))
        print(as_json(sets) if wants_json else as_text(sets))
    return 0 if all(reached) else 1


def _prepare(settings: Settings, replicas: int) -> Prepared:
    prepared = prepare(settings, replicas, thorough=False)
    if prepared.spec.refusal:
        raise InputError(prepared.spec.refusal)
    return prepared


def _announce(job: Job, logdir: Path) -> None:
    spec = job.spec
    goal = (
        f"for {job.benchmark.last_step:,} steps" if spec.target is None else f"to {spec.facts.metric} {spec.target:g}"
    )
    note(
        f"{spec.name}{'' if spec.facts.ruleset else ' (not an MLPerf benchmark)'}: train {goal} "
        f"on {job.world.size} x {job.backend.describe()}, in {job.backend.precision_setting}, "
        f"global batch {job.benchmark.batching.global_size}; logs in {logdir}"
    )
    if spec.departures:
        note(f"{'open division' if spec.tier == 'official' else 'custom tier'}, because of {'; '.join(spec.reasons)}")
    if not job.fingerprint.verified and spec.facts.is_built_in:
        note("warning: only the data's headers are checked; `mlperf-train prepare` reads every sample")
    if spec.unverified:
        note(f"warning: {spec.unverified}")


def _run_one(job: Job, number: int, logdir: Path, trace: Path | None) -> bool:
    settings, spec, world = job.benchmark.settings, job.spec, job.world
    gc.collect()  # Free the previous run's model before the next is built.
    seed = world.broadcast_from_rank0(lambda: secrets.randbits(32) if settings.seed is None else settings.seed + number)
    chosen = {"device": job.backend.name, "precision": job.backend.precision_setting}
    resolved = replace(settings, seed=seed, nexp=1, target=spec.target, **chosen)
    files = world.broadcast_from_rank0(lambda: claim_run_files(logdir, resolved))
    label = f"run {number + 1}/{settings.nexp}"
    timed_run = TimedRun(job, seed, logdir, files.index, observers_of(job, label, files, trace))
    try:
        with explained(job.benchmark, job.backend, world):
            outcome = timed_run.execute()
    except Diverged as fault:
        world.note(f"{label}: aborted, because {fault}")
        return False
    except (InputError, OSError):
        if not timed_run.clock_started and world.rank == 0:
            files.discard()  # Nothing was timed, so the set must not count a failed run.
        raise
    except Stopped:
        if world.rank == 0 and not files.log.stat().st_size:  # The signal came while the caches were cleared.
            files.discard()
        raise
    if world.rank == 0:
        for message in filter(None, (_input_advice(job, outcome, files), outcome.stage.summary(outcome.stage_totals))):
            note(f"{label}: {message}")
    if not outcome.succeeded:
        world.note(f"{label}: aborted, because {spec.facts.metric} {outcome.quality:.4f} misses {spec.target:g}")
    if settings.save_dir:
        folder = _save(job, outcome.stepper, settings.save_dir, files.index)
        world.note(f"{label}: saved the weights in {folder}")
    return outcome.succeeded


def _save(job: Job, stepper: Stepper, save_dir: Path, index: int) -> Path:
    """Save the weights. Every rank joins the collectives; rank 0 writes a draft and renames it once it is complete."""
    world, what = job.world, f"the weights to {save_dir}"

    def begin() -> Path:
        with writing(what):
            save_dir.mkdir(parents=True, exist_ok=True)
            return drafts.enter_context(draft_in(save_dir))

    def finish() -> Path:
        with writing(what):
            stepper.save(draft)
            return place_weights(draft, save_dir, index, only_run=job.benchmark.settings.nexp == 1)

    with explained(job.benchmark, job.backend, world), ExitStack() as drafts:
        draft = world.broadcast_from_rank0(begin)
        if world.rank != 0:
            stepper.save(draft)
        return world.broadcast_from_rank0(finish)


def _input_advice(job: Job, outcome: Outcome, files: RunFiles) -> str | None:
    settings = job.benchmark.settings
    command = ["mlperf-train", "bench", address_of(settings.family), "--config", str(files.config), "--part", "input"]
    command += ["--set", "DGXNNODES=1"] * (settings.dgxnnodes > 1)
    cached, official = bool(job.benchmark.cached_files()), job.spec.tier == "official"
    return input_advice(outcome.waits, outcome.stage.advice(), settings.datadir, cached, shlex.join(command), official)
