"""Tell the user what to change when a run was input-bound."""

from pathlib import Path

from mlperf_train.engine.data_wait import DataWait

_INPUT_BOUND = 0.05  # A wait of this fraction of the training time is worth a change.
_SECONDS_WORTH_SAVING = 10  # This limit does not apply to an official run, where every second is part of the score.
_MAX_WORKERS = 256


def input_advice(
    waits: list[DataWait], stage_advice: list[str], datadir: Path | None, cached: bool, command: str, official: bool
) -> str | None:
    """Return None if little can be saved. `cached` samples come from the user's cache; `command` times the loader."""
    rank, worst = max(enumerate(waits), key=lambda item: item[1].fraction - item[1].first_fraction)
    avoidable = worst.fraction - worst.first_fraction
    if avoidable < _INPUT_BOUND or (not official and avoidable * worst.training_seconds < _SECONDS_WORTH_SAVING):
        return None
    who = f"rank {rank} on {worst.host}, the worst of {len(waits)}," if len(waits) > 1 else "it"
    waited = f"{who} waited for data for {worst.fraction:.1%} of the training time"
    move = f"copy {datadir or 'the data'}" + " and point MLPERF_TRAIN_CACHE" * cached
    remedies = [
        _worker_advice(worst),
        *stage_advice,
        f"if the cores are not busy, {move} to faster storage, such as a local disk",
        f"measure the loader alone: {command}",
    ]
    return "\n  - ".join([f"input-bound: {waited}, with {worst.workers} worker(s) on {worst.cores} core(s)", *remedies])


def _worker_advice(wait: DataWait) -> str:
    spare_cores = min(wait.cores - 1, _MAX_WORKERS)  # The rank itself needs one core.
    if wait.workers < spare_cores:
        return f"set NUM_WORKERS={spare_cores}"
    return "give each rank more cores, with a larger allocation or fewer ranks on a node, and raise NUM_WORKERS"
