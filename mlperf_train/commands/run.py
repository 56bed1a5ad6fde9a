"""Carry out `mlperf-train run` on one rank: set up once, then do each run."""

import gc
import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mlperf_train.backends.select import open_rank
from mlperf_train.commands.identity import identity_of, objection
from mlperf_train.commands.input_advice import input_advice
from mlperf_train.commands.layout_check import require_sound_layout
from mlperf_train.commands.observers import curves_of, observers_of
from mlperf_train.commands.outputs import (
    RunFiles,
    check_save_dir,
    claim_run_files,
    open_logdir,
    place_weights,
    sign_for_trial,
)
from mlperf_train.commands.prepare import Prepared, prepare
from mlperf_train.commands.resuming import Start, StoredSet, checkpoint_interval, fresh_seed
from mlperf_train.commands.stored_runs import locked, stored_logdir
from mlperf_train.commands.unevaluated import Unevaluated, unevaluated_in
from mlperf_train.config.load import Config
from mlperf_train.config.registry import address_of
from mlperf_train.engine.checkpoints.saver import Checkpoints
from mlperf_train.engine.checkpoints.store import latest_checkpoint
from mlperf_train.engine.energy import require_meters
from mlperf_train.engine.explain import explained
from mlperf_train.engine.offline import Verdict, evaluate_offline
from mlperf_train.engine.run import Diverged, Job, Outcome, TimedRun
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.errors import InputError, note
from mlperf_train.host.signals import Stopped
from mlperf_train.host.writing import draft_in, writing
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
        with ExitStack() as self._locks:
            return self._do(number, self._job.world.broadcast_from_rank0(partial(self._begin, number)))

    def _do(self, number: int, start: Start) -> bool:
        world, label = self._job.world, f"run {number + 1}/{self._settings.nexp}"
        if start.stop:
            world.note(f"{label}: already finished, in {start.files.log}")
            succeeded = start.stop.metadata["status"] == "success"
            diverged = start.stop.metadata.get("cause") == "diverged"
            if start.owes_weights and not (diverged or self._settings.save_dir):
                return succeeded  # Its checkpoints stay, for a command that has SAVE_DIR again.
            stepper = self._train_again(start, label) if start.owes_weights and not diverged else None
        elif self._job.spec.facts.evaluated_offline:
            succeeded, stepper = self._train_then_evaluate(start, label)
            diverged = False
        else:
            outcome = self._train(start, label)
            succeeded, diverged = bool(outcome and outcome.succeeded), not outcome
            stepper = outcome.stepper if outcome else None
        if stepper and self._settings.save_dir:
            drafting = partial(self._stored.note_weights_draft, number) if self._stored else None
            folder = _save(self._job, stepper, self._settings.save_dir, start.files.index, drafting)
            world.note(f"{label}: saved the weights in {folder}")
        if self._job.spec.facts.evaluated_offline:
            world.broadcast_from_rank0(Unevaluated(start.files, start.folder).remove)
        if start.folder:
            world.barrier()  # No rank is still writing a checkpoint.
            world.broadcast_from_rank0(partial(self._finish, number, diverged))
        return succeeded

    def _begin(self, number: int) -> Start:
        if self._stored:
            return self._stored.begin(number)
        seed = fresh_seed(self._settings, number)
        if self._job.spec.facts.evaluated_offline and (start := self._find_unevaluated(seed)):
            return start
        return Start(seed, claim_run_files(self.logdir, replace(self._resolved, seed=seed, nexp=1)))

    def _finish(self, number: int, diverged: bool) -> None:
        assert self._stored
        self._stored.finish(number, keeps_checkpoints=diverged)

    def _find_unevaluated(self, seed: int) -> Start | None:
        """Take over a run in LOGDIR whose command ended during evaluation."""
        for each in unevaluated_in(self.logdir):
            if not (each.files.log.exists() and (run := each.trained())):
                continue
            if why := objection(run["identity"], identity_of(self._job, self._resolved), self._job, is_finished=True):
                note(f"warning: {each.files.log} stays unevaluated, because its run {why}")
            elif (self._settings.seed is None or seed == run["seed"]) and each.lock(self._locks):
                sign_for_trial(each.files)
                return Start(run["seed"], each.files, started_ms=0)
        return None

    def _train_then_evaluate(self, start: Start, label: str) -> Verdict:
        job, waiting = self._job, Unevaluated(start.files, start.folder)

        def is_trained() -> bool:
            if start.started_ms is None:
                waiting.remove()  # Its log was deleted.
                waiting.lock(self._locks)
            return bool(waiting.trained())

        if job.world.broadcast_from_rank0(is_trained):
            job.world.note(f"{label}: already trained, so its evaluation continues, in {start.files.log}")
            return self._evaluate(start, label)
        try:
            if not self._train(start, label, waiting.folder):
                return Verdict(False, None)
        except BaseException:
            if job.world.rank == 0 and not start.folder:  # Without CHECKPOINT_DIR, training cannot resume.
                waiting.remove()
            raise
        job.world.broadcast_from_rank0(lambda: waiting.mark_trained(start.seed, identity_of(job, self._resolved)))
        again = "" if start.folder else f", with --logdir {shlex.quote(str(self.logdir))},"
        job.world.note(f"{label}: trained. If its evaluation is interrupted, the same command{again} continues it")
        gc.collect()  # Free the optimizer's state and the CUDA graphs.
        return self._evaluate(start, label)

    def _evaluate(self, start: Start, label: str) -> Verdict:
        job, files, examples = self._job, start.files, self.logdir / f"samples_{start.files.index}"
        with explained(job.benchmark, job.backend, job.world):
            folder = Unevaluated(files, start.folder).folder
            return evaluate_offline(job, folder, files.log, examples, label, curves_of(job, files))

    def _checkpoints(self, start: Start) -> Checkpoints | None:
        if not start.folder:
            return None
        latest, files = latest_checkpoint(start.folder, self._job.world), (start.files.log, start.files.config)
        return Checkpoints(start.folder, checkpoint_interval(self._job), latest, start.started_ms, files)

    def _train(self, start: Start, label: str, snapshot_folder: Path | None = None) -> Outcome | None:
        """Return None if the run diverges."""
        job, spec, world, files = self._job, self._job.spec, self._job.world, start.files
        checkpoints, is_new = self._checkpoints(start), start.started_ms is None
        if checkpoints and not is_new:
            world.note(f"{label}: resuming from step {checkpoints.first_step:,}, in {files.log}")
        observers = observers_of(job, label, files, self._trace)
        timed_run = TimedRun(job, start.seed, self.logdir, files.index, observers, checkpoints, snapshot_folder)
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
        if not (outcome.succeeded or snapshot_folder):
            world.note(f"{label}: aborted, because {spec.facts.metric} {outcome.quality:.4f} misses {spec.target:g}")
        return outcome

    def _train_again(self, start: Start, label: str) -> Stepper | None:
        """Regain the weights of a run that was killed before it had saved them. Its own log stays as it is."""
        if self._job.spec.facts.evaluated_offline:  # Its snapshots are still there, or its weights were saved.
            is_kept = self._job.world.broadcast_from_rank0(Unevaluated(start.files, start.folder).trained)
            return self._evaluate(start, label).stepper if is_kept else None
        job, checkpoints = self._job, self._checkpoints(start)
        assert start.stop and checkpoints
        last = start.stop.metadata["samples_count"] // job.benchmark.batching.global_size
        job.world.note(
            f"{label}: its weights were not saved, so steps {checkpoints.first_step:,} to {last:,} run again"
        )
        spec = replace(job.spec, target=None, evaluation_steps=[at for at in job.spec.evaluation_steps if at <= last])
        with TemporaryDirectory() as scratch, explained(job.benchmark, job.backend, job.world):
            try:
                return (
                    TimedRun(replace(job, spec=spec), start.seed, Path(scratch), 0, (), checkpoints).execute().stepper
                )
            except Diverged as fault:
                raise InputError(f"the weights of {start.files.log} cannot be regained, because {fault}") from None


def _require_shared(folder: Path, world: World) -> None:
    if not all(seen := world.gather(stored_logdir(folder) is not None)):
        raise InputError(f"rank {seen.index(False)} cannot see CHECKPOINT_DIR {folder}, which all nodes must share")


def _save(job: Job, stepper: Stepper, save_dir: Path, index: int, drafting: Callable[[Path], None] | None) -> Path:
    """Save the weights. Every rank joins the collectives; rank 0 writes a draft and renames it once it is complete."""
    world, what = job.world, f"the weights to {save_dir}"

    def begin() -> Path:
        with writing(what):
            save_dir.mkdir(parents=True, exist_ok=True)
            draft = drafts.enter_context(draft_in(save_dir))
        if drafting:
            drafting(draft)
        return draft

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
