"""Carry out `mlperf-train run` on one rank: set up once, then do each run."""

import gc
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from mlperf_train.backends.select import open_rank
from mlperf_train.commands.layout_check import require_sound_layout
from mlperf_train.commands.offline_runs import OfflineRuns
from mlperf_train.commands.outputs import check_save_dir, claim_run_files, open_logdir
from mlperf_train.commands.prepare import Prepared, prepare
from mlperf_train.commands.resuming import Start, StoredSet, fresh_seed
from mlperf_train.commands.saving import save_weights
from mlperf_train.commands.stored_runs import locked, stored_logdir
from mlperf_train.commands.training import train, train_again
from mlperf_train.commands.unevaluated import unevaluated_in
from mlperf_train.config.load import Config
from mlperf_train.engine.energy import require_meters
from mlperf_train.engine.explain import explained
from mlperf_train.engine.job import Job
from mlperf_train.errors import InputError, note
from mlperf_train.parallel.bandwidth import describe_bandwidth
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from mlperf_train.score.formats import as_json
from mlperf_train.score.sets import score_so_far
from mlperf_train.score.text import as_text
from mlperf_train.settings import Settings

_LATER_TRIAL = "MLPERF_TRAIN_LATER_TRIAL"  # run.sub sets it, so that a job times its network only once.


def run(config: Config, placement: Placement, wants_json: bool, trace: Path | None = None) -> int:
    """Do every run, print the score, and return the exit status."""
    settings = config.settings
    with open_rank(settings, placement) as (backend, world, mesh), ExitStack() as resources:
        if settings.energy:
            require_meters(backend, world)
        prepared = world.broadcast_from_rank0(lambda: _prepare(settings, mesh.layout.dp))
        job = Job(prepared.benchmark, prepared.spec, prepared.fingerprint, config.filename, backend, world, mesh)
        require_sound_layout(job.benchmark.settings, backend, world, mesh)
        runs = _Runs(job, trace, resources)
        if world.rank == 0:
            _announce(job, runs.logdir)
        if world.size > 1 and not os.environ.get(_LATER_TRIAL):
            with explained(job.benchmark, backend, world):
                world.note(
                    f"all-reduce: {describe_bandwidth('all-reduce', world, backend.device, backend.synchronize)}"
                )
        reached = [runs.do(number) for number in range(settings.nexp)]
    if placement.rank == 0:
        sets = score_so_far(*runs.logdir.glob("result_*.txt"))
        print(as_json(sets) if wants_json else as_text(sets))
    return 0 if all(reached) else 1


def _prepare(settings: Settings, replicas: int) -> Prepared:
    prepared = prepare(settings, replicas, thorough=False)
    if prepared.spec.refusal:
        raise InputError(prepared.spec.refusal)
    return prepared


def _announce(job: Job, logdir: Path) -> None:
    spec = job.spec
    targets = " and ".join(f"{metric} {value:g}" for metric, value in job.benchmark.settings.quality_targets.items())
    goal = f"for {job.benchmark.last_step:,} steps" if spec.target is None else f"to {targets}"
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


class _Runs:
    """A command's runs, one after another. With CHECKPOINT_DIR, each continues from where it stands."""

    def __init__(self, job: Job, trace: Path | None, resources: ExitStack) -> None:
        self._job, self._trace, self._settings = job, trace, job.benchmark.settings
        chosen = {"device": job.backend.name, "precision": job.backend.precision_setting}
        self._resolved = replace(self._settings, target=job.spec.target, **chosen)
        self._offline = OfflineRuns(job, self._resolved) if job.spec.facts.evaluated_offline else None
        self._stored: StoredSet | None = None  # Only rank 0 has it.
        self.logdir = job.world.broadcast_from_rank0(partial(self._open, resources))
        if folder := self._settings.checkpoint_dir:
            _require_shared(folder, job.world)

    def _open(self, resources: ExitStack) -> Path:
        settings = self._settings
        if settings.checkpoint_dir:
            resources.enter_context(locked(settings.checkpoint_dir))
            self._stored = StoredSet(self._job, self._resolved)
        if settings.save_dir:
            is_waiting = bool(settings.logdir and any(each.trained() for each in unevaluated_in(settings.logdir)))
            check_save_dir(settings.save_dir, resumes=is_waiting or bool(self._stored and self._stored.has_begun))
        return self._stored.open_logdir() if self._stored else open_logdir(settings.logdir, self._job.spec.name)

    def do(self, number: int) -> bool:
        """Bring one run to its end, and return whether it reached its target."""
        gc.collect()  # Free the previous run's model before the next is built.
        with ExitStack() as locks:
            return self._do(number, self._job.world.broadcast_from_rank0(partial(self._begin, number, locks)), locks)

    def _do(self, number: int, start: Start, locks: ExitStack) -> bool:
        job, world, label = self._job, self._job.world, f"run {number + 1}/{self._settings.nexp}"
        if start.stop:
            world.note(f"{label}: already finished, in {start.files.log}")
            succeeded = start.stop.metadata["status"] == "success"
            diverged = start.stop.metadata.get("cause") == "diverged"
            if start.owes_weights and not (diverged or self._settings.save_dir):
                return succeeded  # Its checkpoints stay, for a command that has SAVE_DIR again.
            regain = self._offline.unsaved_weights if self._offline else partial(train_again, job)
            stepper = regain(start, label) if start.owes_weights and not diverged else None
        elif self._offline:
            succeeded, stepper, diverged = self._offline.train_then_evaluate(start, label, self._trace, locks)
        else:
            outcome = train(job, start, label, self._trace)
            succeeded, diverged = bool(outcome and outcome.succeeded), not outcome
            stepper = outcome.stepper if outcome else None
        if stepper and self._settings.save_dir:
            drafting = partial(self._stored.note_weights_draft, number) if self._stored else None
            folder = save_weights(job, stepper, self._settings.save_dir, start.files.index, drafting)
            world.note(f"{label}: saved the weights in {folder}")
        if self._offline:
            self._offline.clean_up(start)
        if start.folder:
            world.barrier()  # No rank is still writing a checkpoint.
            world.broadcast_from_rank0(partial(self._finish, number, diverged))
        return succeeded

    def _begin(self, number: int, locks: ExitStack) -> Start:
        if self._stored:
            return self._stored.begin(number)
        seed = fresh_seed(self._settings, number)
        if self._offline and (start := self._offline.take_over(self.logdir, seed, locks)):
            return start
        return Start(seed, claim_run_files(self.logdir, replace(self._resolved, seed=seed, nexp=1)))

    def _finish(self, number: int, diverged: bool) -> None:
        assert self._stored
        self._stored.finish(number, keeps_checkpoints=diverged)


def _require_shared(folder: Path, world: World) -> None:
    if not all(seen := world.gather(stored_logdir(folder) is not None)):
        raise InputError(f"rank {seen.index(False)} cannot see CHECKPOINT_DIR {folder}, which all nodes must share")
