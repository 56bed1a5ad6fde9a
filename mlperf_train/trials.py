"""Record the trials of a Slurm job. slurm/run.sub calls this as `python -m mlperf_train.trials COMMAND`.

The record is kept in LOGDIR, so that a requeued job continues where it stopped. Lines that start with `export` are
for run.sub, and all other output is for the user. Only the commands that read logs import the scorer, which is slow
to load.
"""

import argparse
import json
import os
import re
import secrets
import shlex
import socket
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, takewhile
from pathlib import Path

from mlperf_train.commands.outputs import TRIAL_VARIABLE, files_of_trial, open_logdir
from mlperf_train.commands.stored_runs import NUMBER_VARIABLE, ended_by_itself, stored_runs
from mlperf_train.commands.unevaluated import Unevaluated
from mlperf_train.config.dialects.translate import benchmarks_suggested_by, translated_names
from mlperf_train.config.load import load_config
from mlperf_train.config.plug_ins import installed
from mlperf_train.config.registry import address_of, families, family_at
from mlperf_train.errors import InputError, note, printable, reading
from mlperf_train.host.writing import write_file
from mlperf_train.parallel.placement import job_port
from mlperf_train.settings import Settings

_CUT_FOLDER = ".cut"  # It holds the logs of interrupted trials, and is hidden so that the scorer skips them.
# If the user exports these, they must override a container image's values, as settings do.
_LIBRARY_VARIABLE = re.compile(
    r"(?!NCCL_VERSION$)(NCCL|TORCH_NCCL|GLOO|HCCL|NVTE|UCX|FI)_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|"
    r"CUDA_DEVICE_MAX_CONNECTIONS|OMP_NUM_THREADS",
    re.ASCII,
)


@dataclass
class Trial:
    number: int
    seed: int
    name: str  # It is unique to this run, and marks the run's resolved config.
    state: str = "running"  # It becomes "passed", "failed" or "cut" (interrupted by a requeue).
    log: str | None = None


@dataclass
class Record:
    path: Path
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Record":
        with reading(path):
            return cls(path, [Trial(**trial) for trial in json.loads(path.read_text())["trials"]])

    def save(self) -> None:
        text = json.dumps({"trials": [asdict(trial) for trial in self.trials]}, indent=2)
        write_file(self.path, f"{text}\n".encode())

    @property
    def counted(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state != "cut"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mlperf_train.trials", description="Internal to run.sub.")
    parser.add_argument("command", choices=("describe", "open", "next", "judge", "score"))
    parser.add_argument("status", nargs="?", type=int, default=0, help="for judge: the exit status of the trial")
    arguments = parser.parse_args()
    try:
        return _dispatch(arguments.command, arguments.status)
    except (InputError, OSError) as error:
        note(f"run.sub: {error}")
        return 2


def _dispatch(command: str, status: int) -> int:
    settings = load_config(exported_benchmark()).settings
    if command == "describe":
        script = os.environ.get("RUN_AND_TIME") or Path(__file__).parent / "slurm/run_and_time.sh"
        _export(BENCHMARK=address_of(settings.family))
        _export(DGXNGPU=settings.dgxngpu, NEXP=settings.nexp, RUN_AND_TIME=script)
        tuning = sorted(filter(_LIBRARY_VARIABLE.fullmatch, os.environ))
        _export(SETTING_NAMES=" ".join([*settings.names(), *translated_names(settings.family), *tuning]))
        return 0
    if not (settings.logdir and (job := os.environ.get("SLURM_JOB_ID"))):
        raise InputError(f"`{command}` needs the LOGDIR and SLURM_JOB_ID of a job")
    latest, unused = _record_paths(settings.logdir, job)
    if command == "open":
        open_logdir(settings.logdir, settings.family)
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and latest.exists()
        if requeued and settings.checkpoint_dir:
            record = _resume_from_checkpoints(Record.load(latest), settings.checkpoint_dir)
        else:
            record = _resume(Record.load(latest)) if requeued else Record(unused)
    else:
        record = Record.load(latest)
    if command == "next":
        _begin_trial(record, settings, job)
    elif command == "judge":
        _judge(record.trials[-1], settings.logdir, status)
    record.save()
    return _score(record) if command == "score" else 0


def _record_paths(logdir: Path, job: str) -> tuple[Path, Path]:
    """Return this job ID's latest record and an unused path. An ID recurs if run.sub runs twice in an allocation."""
    latest = unused = logdir / f"job_{job}.json"
    later = (logdir / f"job_{job}-{number}.json" for number in count(2))
    while unused.exists():
        latest, unused = unused, next(later)
    return latest, unused


def exported_benchmark() -> str:
    if name := os.environ.get("BENCHMARK"):
        if not family_at(name):
            choices = ", ".join([*families(), *installed()])
            raise InputError(f"BENCHMARK={name} must be one of {choices}, or a Python file")
        return name
    matches = benchmarks_suggested_by(os.environ)
    if len(matches) != 1:
        found = f"fit {' and '.join(matches)}" if matches else "do not identify the benchmark"
        raise InputError(f"the exported variables {found}: export BENCHMARK as one of {', '.join(families())}")
    return matches[0]


def _resume(record: Record) -> Record:
    """Mark the last trial as cut if the requeue interrupted it. Its log decides, as run.sub sees only a failure."""
    from mlperf_train.score import read_log

    if not record.trials or (last := record.trials[-1]).state == "cut":
        return record
    logdir = record.path.parent
    files = files_of_trial(logdir, last.name)
    stop = read_log(files.log).first("run_stop") if files and files.log.exists() else None
    if stop and ended_by_itself(stop.metadata):
        if last.state == "running":
            _judge(last, logdir, status=0)
    elif files and Unevaluated(files).trained():  # The next trial has its seed, and so takes over its log.
        last.state, last.log = "cut", None
        print(f"trial {last.number}: interrupted by the requeue, and its evaluation continues")
    else:
        last.state, last.log = "cut", None
        if files:
            folder = Path(_CUT_FOLDER, last.name)
            (logdir / folder).mkdir(parents=True, exist_ok=True)
            for path in filter(Path.exists, (files.log, files.config)):
                path.rename(logdir / folder / path.name)
            last.log = str(folder / files.log.name)
        print(f"trial {last.number}: interrupted by the requeue, and runs again with its seed{_where(last)}")
    print(f"requeued: {len(record.counted)} finished trial(s) are kept")
    return record


def _resume_from_checkpoints(record: Record, checkpoint_dir: Path) -> Record:
    """Go back to the first trial that is unfinished. `mlperf-train run` continues it, and skips the finished ones."""
    finished = {number for number, run in stored_runs(checkpoint_dir).items() if run.is_finished}
    record.trials = list(takewhile(lambda trial: trial.number in finished and trial.state != "running", record.counted))
    print(f"requeued: {len(record.trials)} finished trial(s) are kept, and the next continues from its checkpoint")
    return record


def _begin_trial(record: Record, settings: Settings, job: str) -> None:
    done = len(record.counted)
    if done >= settings.nexp:
        _export(TRIAL="")
        return
    first_seed = record.trials[0].seed if record.trials else settings.seed
    seed = (secrets.randbits(32) if first_seed is None else first_seed) + done
    trial = Trial(done + 1, seed, f"job_{job}_trial_{done + 1}_{secrets.token_hex(3)}")
    if settings.checkpoint_dir and (stored := stored_runs(settings.checkpoint_dir).get(trial.number)):
        trial.name, trial.seed = stored.name, stored.seed if settings.seed is None else seed
    record.trials.append(trial)
    _export(TRIAL=trial.number, TRIAL_SEED=trial.seed, TRIAL_PORT=_free_port(), **{TRIAL_VARIABLE: trial.name})
    _export(TRIAL_OUTPUT=f"{record.path.stem}_trial_{trial.number}.out", **{NUMBER_VARIABLE: trial.number})
    print(f"Beginning trial {trial.number} of {settings.nexp}, with seed {trial.seed}")


def _free_port() -> int:
    """Return a port that is free on this node, which is rank 0's."""
    for attempt in range(100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", job_port(attempt)))
            return job_port(attempt)
    raise InputError("there is no free port for the ranks' rendezvous: export MASTER_PORT")


def _judge(trial: Trial, logdir: Path, status: int) -> None:
    from mlperf_train.score import check
    from mlperf_train.score.text import described, figures

    files = files_of_trial(logdir, trial.name)
    trial.state, trial.log = "failed", files.log.name if files else None
    lines = [f"no record of a run, exit status {status}"]
    with suppress(InputError):  # A rank that was killed at once leaves an empty log.
        if files:
            result = check(files.log)[0]
            run = result.runs[0]
            if run.converged and run.compliant and status == 0:
                trial.state = "passed"
            time = f" after {run.minutes:.3f} min" if run.minutes else ""
            time += f", {words}" if (words := figures(run, result.metric)) else ""
            compliance = "compliant" if run.compliant else "not compliant"
            lines = [f"{run.status}{time}, {compliance}, exit status {status}"]
            lines += [f"  {described(finding, result)}" for finding in run.findings]
    lines[0] = f"trial {trial.number}: {trial.state}: {lines[0]}{_where(trial)}"
    print(printable("\n".join(lines)))


def _where(trial: Trial) -> str:
    return f" ({trial.log})" if trial.log else ""


def _score(record: Record) -> int:
    """Print the score and return the job's exit status. Too few runs are not a failure, as other jobs may add more."""
    from mlperf_train.score import read_log
    from mlperf_train.score.sets import score_so_far
    from mlperf_train.score.text import as_text

    if not any(trial.log for trial in record.counted):
        raise InputError("no trial left a log; the messages above say why")
    own, logs = {trial.log for trial in record.counted}, sorted(record.path.parent.glob("result_*.txt"))
    running = [path for path in logs if path.name not in own and not read_log(path).first("run_stop")]
    for path in running:
        print(printable(f"{path.name} is another job's unfinished log, and is left out of this score"))
    sets = score_so_far(*(path for path in logs if path not in running))
    passed = sum(trial.state == "passed" for trial in record.counted)
    print(f"\n{as_text(sets)}\n{passed} of {len(record.counted)} trials passed")
    has_errors = any(finding.severity == "error" for result in sets for finding in result.findings)
    return 0 if passed == len(record.counted) and not has_errors else 1


def _export(**variables: object) -> None:
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(str(value))}")


if __name__ == "__main__":
    sys.exit(main())
