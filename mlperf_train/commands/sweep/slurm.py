"""Submit a sweep as Slurm arrays. Each task runs this module, which calls run.sub for each run of its point."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.commands.sweep.record import RECORD_NAME, Point, Record, read_record
from mlperf_train.commands.sweep.training import missing_runs, train
from mlperf_train.errors import InputError, note
from mlperf_train.host.signals import Stopped

_SCRIPTS = Path(__file__).parents[2] / "slurm"
_SPARE_MINUTES = 5  # This is added once for the job's start-up and once for each run's.


@dataclass(frozen=True)
class Array:
    job: str
    nodes: int
    points: list[str]


@dataclass(frozen=True)
class Submitted:
    """Its fields are those of `sweep --slurm --json`."""

    folder: str
    arrays: list[Array]


def sbatch_options(text: str) -> list[str]:
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which is not on PATH")
    try:
        return shlex.split(text)
    except ValueError as fault:
        raise InputError(f"--slurm={text} cannot be read: {fault}") from None


def submit(
    folder: Path, record: Record, points: Sequence[Point], variables: Mapping[str, str], options: Sequence[str]
) -> Submitted:
    """Submit the points that lack runs. The tasks of one array must all have the same number of nodes."""
    by_nodes: dict[int, list[Point]] = defaultdict(list)
    for point in points:
        if missing_runs(folder, record, point):
            by_nodes[int(point.settings["DGXNNODES"])].append(point)
    arrays: list[Array] = []
    for nodes, members in by_nodes.items():
        tasks = ",".join(str(record.points.index(point)) for point in members)
        output = f"{str(folder.absolute()).replace('%', '%%')}/slurm-%A_%a.out"
        command = ["sbatch", "--parsable", f"--nodes={nodes}", f"--array={tasks}", f"--output={output}"]
        command += [*_time_limit(variables, members[0].runs), *options]
        command += [str(_SCRIPTS / "sweep.sub"), sys.executable, str(folder.absolute())]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            queued = "".join(f"; job {array.job} is already submitted" for array in arrays)
            raise InputError(f"sbatch refused the array for {nodes} node(s), as its message above says{queued}")
        arrays.append(Array(done.stdout.strip().partition(";")[0], nodes, [point.folder for point in members]))
    return Submitted(str(folder), arrays)


def _time_limit(variables: Mapping[str, str], runs: int) -> list[str]:
    """WALLTIME is for the config's own number of runs, so the limit of one run comes first."""
    one_run = variables.get("WALLTIME_RUNANDTIME") or variables.get("WALLTIME_MINUTES") or ""
    limit = (
        _SPARE_MINUTES + runs * (int(one_run) + _SPARE_MINUTES) if one_run.isdecimal() else variables.get("WALLTIME")
    )
    return [f"--time={limit}"] if limit and not os.environ.get("SBATCH_TIMELIMIT") else []


def _start_in_job(benchmark: str, config: Path, assignments: Sequence[str]) -> list[str]:
    """The sweep has checked the point, and itself continues after a requeue. Only a container has its own Python."""
    script = 'source "$0" && { [[ -n ${CONT-} ]] || export MLPERF_PYTHON=${MLPERF_PYTHON:-$1}; }'
    script += ' && exec env "${@:2}" >&2'  # The ranks' progress and errors are on run.sub's standard output.
    variables = [*assignments, "CHECK_PLAN=0", "SLURM_RESTART_COUNT=0"]
    return ["bash", "-c", script, str(config), sys.executable, *variables, "bash", str(_SCRIPTS / "run.sub")]


def _task(folder: Path, index: int) -> int:
    try:
        if not (record := read_record(folder)) or index >= len(record.points):
            raise InputError(f"{folder / RECORD_NAME} has no point {index}; all nodes must share that folder")
        return 0 if train(folder, record, [record.points[index]], _start_in_job) else 1
    except (InputError, OSError) as error:
        note(f"sweep.sub: {error}")
        return 2
    except Stopped as stop:
        note(f"sweep.sub: {stop}")
        return stop.exit_status


if __name__ == "__main__":
    sys.exit(_task(Path(sys.argv[1]), int(sys.argv[2])))
