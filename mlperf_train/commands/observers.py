"""Choose what follows a run while it trains."""

from pathlib import Path

from mlperf_train.commands.outputs import RunFiles
from mlperf_train.engine.job import Job
from mlperf_train.engine.observer import Observer
from mlperf_train.engine.progress import Progress
from mlperf_train.engine.trace import TracedSteps, trace_files


def observers_of(job: Job, label: str, files: RunFiles, trace: Path | None) -> list[Observer]:
    """Every rank must call this. The observers end in reverse order, so the progress bar is gone before they print."""
    world, spec = job.world, job.spec
    observers: list[Observer] = []
    if trace:
        path = world.broadcast_from_rank0(lambda: trace_files(trace, world.size, files.index))[world.rank]
        observers.append(TracedSteps(label, job.backend, spec.evaluation_steps, path, shown=world.rank == 0))
    return [*observers, *curves_of(job, files), Progress(label, spec, shown=world.rank == 0)]


def curves_of(job: Job, files: RunFiles) -> list[Observer]:
    if not job.benchmark.settings.tensorboard or job.world.rank:
        return []
    from mlperf_train.engine.curves import Curves  # It needs the tensorboard extra.

    return [Curves(files.log.parent / "tensorboard" / f"run_{files.index}", job.spec.facts.metric)]
