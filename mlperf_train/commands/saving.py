"""Save a finished run's weights in SAVE_DIR."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from mlperf_train.commands.outputs import place_weights
from mlperf_train.engine.explain import explained
from mlperf_train.engine.job import Job
from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.host.writing import draft_in, writing


def save_weights(
    job: Job, stepper: Stepper, save_dir: Path, index: int, drafting: Callable[[Path], None] | None
) -> Path:
    """Every rank joins the collectives. Rank 0 writes a draft, and renames it once it is complete."""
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
