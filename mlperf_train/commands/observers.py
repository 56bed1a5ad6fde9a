"""Choose what follows a run while it trains."""

from pathlib import Path

from mlperf_train.commands.outputs import RunFiles
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.progress import Progress
from mlperf_train.engine.run import Job


def observers_of(job: Job, label: str, files: RunFiles, trace: Path | None) -> list[Observer]:
    return [Progress(label, job.spec, shown=job.world.rank == 0)]
