"""Finish the log of a run whose checkpoints are evaluated after training. Any later process can continue it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mlperf_train.mllog.attempts import joined
from mlperf_train.mllog.markers import Markers
from mlperf_train.mllog.reader import read_log
from mlperf_train.mllog.records import is_number
from mlperf_train.mllog.run_log import Cause

_FOLLOWS = {
    "eval_start": (None, "eval_stop"),
    "eval_accuracy": ("eval_start", "eval_accuracy"),
    "eval_stop": ("eval_accuracy",),
    "run_stop": (None, "eval_stop"),
}


@dataclass
class Timed:
    """A checkpoint. Its time is that of the `block_stop` after its last update."""

    position: dict[str, Any]
    time_ms: int
    qualities: dict[str, float] = field(default_factory=dict)  # It is empty until an evaluation has finished.


class Divergence(NamedTuple):
    samples: int
    reason: str


class Trained(NamedTuple):
    checkpoints: dict[int, Timed]  # By their sample counts.
    divergence: Divergence | None  # It ended training early.
    has_ended: bool


def read_trained(path: Path) -> Trained:
    log, timed, unfinished = joined(read_log(path)), dict[int, Timed](), dict[str, float]()
    divergence = None
    for record in log.among({"block_stop", "eval_accuracy", "eval_stop"}):
        position = {name: record.metadata[name] for name in ("epoch_num", "samples_count")}
        if reason := record.metadata.get("diverged"):
            divergence = Divergence(position["samples_count"], reason)
        elif record.key == "block_stop":
            timed[position["samples_count"]] = Timed(position, int(record.time_ms))
        elif record.key == "eval_accuracy":
            unfinished[record.metadata["metric"]] = record.value if is_number(record.value) else float("nan")
        else:
            timed[position["samples_count"]].qualities, unfinished = unfinished, {}
    return Trained(timed, divergence, bool(log.first("run_stop")))


class LaterEvaluations:
    """Nothing here aborts the run, since its clock is not running. Without a path, nothing is written."""

    def __init__(self, path: Path | None) -> None:
        self._markers = Markers(lambda: path, defer=False, follows=_FOLLOWS)

    def evaluating(self, checkpoint: Timed) -> None:
        self._markers.write("eval_start", None, checkpoint.position)

    def evaluated(self, checkpoint: Timed, qualities: Mapping[str, float]) -> None:
        for metric, quality in qualities.items():
            self._markers.write("eval_accuracy", quality, checkpoint.position | {"metric": metric})
        self._markers.write("eval_stop", None, checkpoint.position)
        checkpoint.qualities = dict(qualities)

    def stop(self, checkpoint: Timed, cause: Cause | None, reason: str) -> None:
        """Write `run_stop` with the checkpoint's time. Without a cause, the run is a success."""
        status = {"status": "aborted", "reason": reason, "cause": cause.value} if cause else {"status": "success"}
        self._markers.write("run_stop", None, status | checkpoint.position, checkpoint.time_ms)

    def close(self) -> None:
        self._markers.close()
