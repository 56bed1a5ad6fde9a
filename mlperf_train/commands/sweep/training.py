"""Do the missing runs of a sweep. Each has its own processes, so that one that crashes affects no other."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from mlperf_train.commands.stored_runs import ended_by_itself, stored_runs
from mlperf_train.commands.sweep.grid import label
from mlperf_train.commands.sweep.record import Point, Record
from mlperf_train.commands.unevaluated import unevaluated_in
from mlperf_train.errors import note
from mlperf_train.host.child import call
from mlperf_train.host.signals import describe_exit
from mlperf_train.host.writing import writing
from mlperf_train.mllog.reader import read_log

_CUT_FOLDER = ".cut"  # It holds the logs of interrupted runs, and is hidden so that the scorer skips them.

# It takes the benchmark, a point's config and the run's own settings as NAME=VALUE, and returns the run's command.
Starter = Callable[[str, Path, Sequence[str]], list[str]]


def start_here(benchmark: str, config: Path, assignments: Sequence[str]) -> list[str]:
    flags = [f"--set={assignment}" for assignment in assignments]
    return [sys.executable, "-m", "mlperf_train", "run", benchmark, f"--config={config}", *flags]


def finished_logs(logdir: Path) -> dict[Path, object]:
    """Return the seed of each run that came to a result of its own. A signal or an error is no result."""
    seeds = {}
    for path in sorted(logdir.glob("result_*.txt")):
        log = read_log(path)
        if (stops := log.all("run_stop")) and ended_by_itself(stops[-1].metadata):
            seeds[path] = log.value("seed")
    return seeds


def missing_runs(folder: Path, record: Record, point: Point) -> list[int]:
    seeds = list(finished_logs(folder / point.folder).values())
    return [number for number in range(point.runs) if record.seed + number not in seeds or _owes_weights(point, number)]


def _owes_weights(point: Point, number: int) -> bool:
    """A run that was killed after `run_stop` regains its weights from its last checkpoint."""
    if not (point.checkpoint_dir and point.save_dir):
        return False
    runs = stored_runs(_own_folder(point.checkpoint_dir, point, number)).values()
    return any(run.owes_weights and not run.is_finished for run in runs)


def _own_folder(parent: str, point: Point, number: int) -> Path:
    return Path(parent, point.folder, f"run_{number}")


def train(folder: Path, record: Record, points: Sequence[Point], start: Starter) -> bool:
    """Return whether every run has a result.

    The points take turns, so that a machine whose speed drifts favours none. One that fails gets no further turn.
    """
    turns = sorted((run, index) for index, point in enumerate(points) for run in missing_runs(folder, record, point))
    failed = set()
    for turn, (number, index) in enumerate(turns, start=1):
        if index not in failed:
            title = f"sweep {turn}/{len(turns)}: {label(points[index].values)}, run {number + 1}"
            if fault := _run(folder, record, points[index], number, start, title):
                note(f"{title} has no result, because {fault}; the same command tries again")
                failed.add(index)
    return not failed


@contextmanager
def locked(folder: Path) -> Iterator[int | None]:
    """Yield the lock's descriptor, or None if it is taken. A child that inherits it keeps it after our SIGKILL."""
    with writing(f"to {folder}"):
        file = (folder / ".lock").open("a")
    with file:
        descriptor: int | None = file.fileno()
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            descriptor = None
        except OSError as error:  # Lustre may be mounted without locks.
            note(f"warning: {folder} has no locks ({error.strerror}), so start only one sweep on it at a time")
        yield descriptor


def _run(folder: Path, record: Record, point: Point, number: int, start: Starter, title: str) -> str | None:
    """Return why the run has no result, if it has none."""
    logdir = folder.absolute() / point.folder
    own = {"LOGDIR": logdir, "NEXP": 1, "SEED": record.seed + number}
    for name, parent in {"SAVE_DIR": point.save_dir, "CHECKPOINT_DIR": point.checkpoint_dir}.items():
        own[name] = _own_folder(parent, point, number) if parent else ""
    with locked(logdir) as lock:
        if lock is None:
            return "another process is training this point"
        if number not in missing_runs(folder, record, point):  # Another process has done it meanwhile.
            return None
        note(title)
        if not point.checkpoint_dir:  # With checkpoints, the run continues its own log.
            _set_aside_unfinished(logdir)
        assignments = [f"{name}={value}" for name, value in own.items()]
        command = start(record.benchmark, logdir / point.config, assignments)
        status = call(command, stdout=subprocess.DEVNULL, pass_fds=[lock])  # It would print only a partial score.
        if number in missing_runs(folder, record, point):
            return f"it {describe_exit(status)}"
        _set_aside_unfinished(logdir)
    return None


def _set_aside_unfinished(logdir: Path) -> None:
    """A run that was interrupted in its offline evaluation stays, since the command with its seed continues it."""
    trained = {each.files.log for each in unevaluated_in(logdir) if each.trained()}
    for log in sorted(set(logdir.glob("result_*.txt")) - finished_logs(logdir).keys() - trained):
        index = log.stem.removeprefix("result_")
        aside = next(path for n in count() if not os.path.lexists(path := logdir / _CUT_FOLDER / str(n)))
        aside.mkdir(parents=True)
        for path in filter(Path.exists, (logdir / f"config_{index}.sh", logdir / "tensorboard" / f"run_{index}", log)):
            path.rename(aside / path.name)
        note(f"sweep: {log.name} was interrupted and does not count; it is now in {aside}")
