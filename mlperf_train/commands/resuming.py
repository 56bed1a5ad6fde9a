"""Find out from CHECKPOINT_DIR and the logs how far each of a command's runs has come. Only rank 0 does this."""

import os
import secrets
import shutil
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from mlperf_train.commands.identity import identity_of, objection
from mlperf_train.commands.outputs import TRIAL_VARIABLE, RunFiles, claim_run_files, files_of_trial, open_logdir
from mlperf_train.commands.stored_runs import (
    NUMBER_VARIABLE,
    StoredRun,
    ended_by_itself,
    run_folder,
    store_logdir,
    store_run,
    stored_logdir,
    stored_runs,
)
from mlperf_train.engine.checkpoints.store import published_in, remove_checkpoints
from mlperf_train.engine.job import Job
from mlperf_train.errors import InputError
from mlperf_train.mllog.reader import read_log
from mlperf_train.mllog.records import Record
from mlperf_train.settings import Settings

_LONGEST_FIRST_INTERVAL = 1000
_AFRESH = "To start afresh, choose another CHECKPOINT_DIR."


@dataclass(frozen=True)
class Start:
    """Where one run stands when its turn comes."""

    seed: int
    files: RunFiles
    folder: Path | None = None  # That of its checkpoints.
    started_ms: int | None = None
    stop: Record | None = None  # Its `run_stop`, if it has ended by itself.
    owes_weights: bool = False


def fresh_seed(settings: Settings, number: int) -> int:
    return secrets.randbits(32) if settings.seed is None else settings.seed + number


def first_interval(job: Job) -> int:
    """Return the steps between checkpoints without CHECKPOINT_EVERY, until a write proves to take longer."""
    between = max(later - earlier for earlier, later in pairwise([0, *job.spec.evaluation_steps]))
    return min(between, _LONGEST_FIRST_INTERVAL)


class StoredSet:
    """The runs in a CHECKPOINT_DIR, whose lock the caller holds. `number` counts this command's runs from 0."""

    def __init__(self, job: Job, resolved: Settings) -> None:
        assert resolved.checkpoint_dir
        self._resolved, self._folder = resolved, resolved.checkpoint_dir
        self._first, self._runs = int(os.environ.get(NUMBER_VARIABLE) or 1), stored_runs(self._folder)
        self._identity, self._benchmark = identity_of(job, resolved), job.spec.name
        self._found_logdir = self._find_logdir()
        self._started: dict[int, Start] = {}
        for place, run in self._runs.items():
            if start := self._read_start(place, run, self._found_logdir):
                self._require_same(place, run, start, job)
                self._started[place] = start

    def open_logdir(self) -> Path:
        self.logdir = open_logdir(self._found_logdir, self._benchmark)
        store_logdir(self._folder, self.logdir)
        return self.logdir

    @property
    def has_begun(self) -> bool:
        return any(self._first + number in self._started for number in range(self._resolved.nexp))

    def begin(self, number: int) -> Start:
        place, settings = self._first + number, self._resolved
        run, start = self._runs.get(place), self._started.get(place)
        if run and start:
            self._remove_weights_draft(run)
            if not start.stop:
                run.identity, run.owes_weights = self._identity, bool(settings.save_dir)
                store_run(self._folder, place, run)
            return start
        seed = run.seed if run and settings.seed is None else fresh_seed(settings, number)
        if run:
            self._discard_files(run)
        name = os.environ.get(TRIAL_VARIABLE) or f"run_{place}_{secrets.token_hex(8)}"
        self._runs[place] = StoredRun(
            name=name, seed=seed, identity=self._identity, owes_weights=bool(settings.save_dir)
        )
        store_run(self._folder, place, self._runs[place])
        files = claim_run_files(self.logdir, replace(settings, seed=seed, nexp=1), name)
        return Start(seed, files, run_folder(self._folder, place))

    def note_weights_draft(self, number: int, draft: Path) -> None:
        self._runs[place := self._first + number].weights_draft = draft.parent.name
        store_run(self._folder, place, self._runs[place])

    def finish(self, number: int, keeps_checkpoints: bool) -> None:
        run = self._runs[place := self._first + number]
        run.is_finished, run.owes_weights, run.weights_draft = True, False, None
        store_run(self._folder, place, run)
        remove_checkpoints(run_folder(self._folder, place), drafts_only=keeps_checkpoints)

    def _find_logdir(self) -> Path | None:
        if self._resolved.logdir or not (stored := stored_logdir(self._folder)):
            return self._resolved.logdir
        here = Path("logs", self._benchmark, stored.name)  # The working folder may have moved, with the logs in it.
        if any(files_of_trial(here, run.name) for run in self._runs.values()):
            return here
        return stored if stored.is_dir() else None

    def _read_start(self, place: int, run: StoredRun, logdir: Path | None) -> Start | None:
        """Return None for a run whose clock has never started."""
        folder, files = run_folder(self._folder, place), files_of_trial(logdir, run.name) if logdir else None
        log = read_log(files.log) if files and files.log.exists() else None
        if files and log and (started := log.first("run_start")):
            stop = next((each for each in log.all("run_stop") if ended_by_itself(each.metadata)), None)
            return Start(run.seed, files, folder, int(started.time_ms), stop, run.owes_weights)
        if run.is_finished or published_in(folder):
            raise InputError(
                f"run {place} in CHECKPOINT_DIR {self._folder} wrote its log and its config to "
                f"{stored_logdir(self._folder)}. Set LOGDIR to the folder that holds them now. {_AFRESH}"
            )
        return None

    def _require_same(self, place: int, run: StoredRun, start: Start, job: Job) -> None:
        seed, number = self._resolved.seed, place - self._first
        problem = objection(run.identity, self._identity, job, is_finished=start.stop is not None)
        if seed is not None and number in range(self._resolved.nexp) and run.seed != seed + number:
            problem = problem or f"has SEED={run.seed} (now {seed + number})"
        if problem:
            raise InputError(f"run {place} in CHECKPOINT_DIR {self._folder} {problem}. {_AFRESH}")

    def _discard_files(self, run: StoredRun) -> None:
        """Nothing was timed, so the run begins anew. It may have been killed between claiming a log and its config."""
        if files := files_of_trial(self.logdir, run.name):
            files.discard()
            return
        for log in self.logdir.glob("result_*.txt"):
            if not (log.stat().st_size or log.with_name(f"config_{log.stem.removeprefix('result_')}.sh").exists()):
                log.unlink()

    def _remove_weights_draft(self, run: StoredRun) -> None:
        if self._resolved.save_dir and run.weights_draft:
            for draft in self._resolved.save_dir.glob(".mlperf-draft-*"):
                if draft.name == run.weights_draft:
                    shutil.rmtree(draft, ignore_errors=True)
