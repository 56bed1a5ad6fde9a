"""The runs of a benchmark whose checkpoints are evaluated after training. A later command can finish the evaluation."""

import gc
import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.commands.identity import identity_of, objection
from mlperf_train.commands.observers import curves_of
from mlperf_train.commands.outputs import sign_for_trial
from mlperf_train.commands.resuming import Start
from mlperf_train.commands.training import train
from mlperf_train.commands.unevaluated import Unevaluated, unevaluated_in
from mlperf_train.engine.explain import explained
from mlperf_train.engine.job import Job
from mlperf_train.engine.offline import Verdict, evaluate_offline
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.errors import note
from mlperf_train.settings import Settings


@dataclass(frozen=True)
class OfflineRuns:
    """Every rank calls every method but `take_over`. `locks` keeps other commands away until the run has ended."""

    job: Job
    resolved: Settings

    def take_over(self, logdir: Path, seed: int, locks: ExitStack) -> Start | None:
        """On rank 0, find a run like this one whose command ended during evaluation."""
        for each in unevaluated_in(logdir):
            if not (each.files.log.exists() and (run := each.trained())):
                continue
            if why := objection(run["identity"], identity_of(self.job, self.resolved), self.job, is_finished=True):
                note(f"warning: {each.files.log} stays unevaluated, because its run {why}")
            elif (self.resolved.seed is None or seed == run["seed"]) and each.lock(locks):
                sign_for_trial(each.files)
                return Start(run["seed"], each.files, started_ms=0)
        return None

    def train_then_evaluate(self, start: Start, label: str, trace: Path | None, locks: ExitStack) -> Verdict:
        job, world, waiting = self.job, self.job.world, _waiting(start)

        def is_trained() -> bool:
            if start.started_ms is None:
                waiting.remove()  # Its log was deleted.
                waiting.lock(locks)
            return bool(waiting.trained())

        if world.broadcast_from_rank0(is_trained):
            world.note(f"{label}: already trained, so its evaluation continues, in {start.files.log}")
            return self._evaluate(start, label)
        try:
            if not train(job, start, label, trace, waiting.folder):
                return Verdict(False, None, diverged=True)
        except BaseException:
            if world.rank == 0 and not start.folder:  # Without CHECKPOINT_DIR, training cannot resume.
                waiting.remove()
            raise
        world.broadcast_from_rank0(lambda: waiting.mark_trained(start.seed, identity_of(job, self.resolved)))
        world.note(f"{label}: trained. If its evaluation is interrupted, {self._command_to_continue(start)} resumes it")
        gc.collect()  # Free the optimizer's state and the CUDA graphs.
        return self._evaluate(start, label)

    def unsaved_weights(self, start: Start, label: str) -> Stepper | None:
        """Load the weights of a run that has ended. If its checkpoints are gone, the weights were saved."""
        is_kept = self.job.world.broadcast_from_rank0(_waiting(start).trained)
        return self._evaluate(start, label).stepper if is_kept else None

    def clean_up(self, start: Start) -> None:
        self.job.world.broadcast_from_rank0(_waiting(start).remove)

    def _command_to_continue(self, start: Start) -> str:
        """Without CHECKPOINT_DIR, a command of several runs would train the finished ones again."""
        if start.folder:
            return "the same command"
        flags = ["--logdir", str(start.files.log.parent)]
        flags += ["--runs", "1", "--set", f"SEED={start.seed}"] * (self.resolved.nexp > 1)
        return f"the same command with `{shlex.join(flags)}`"

    def _evaluate(self, start: Start, label: str) -> Verdict:
        job, files = self.job, start.files
        examples = files.log.with_name(f"samples_{files.index}")
        with explained(job.benchmark, job.backend, job.world):
            return evaluate_offline(job, _waiting(start).folder, files.log, examples, label, curves_of(job, files))


def _waiting(start: Start) -> Unevaluated:
    return Unevaluated(start.files, start.folder)
