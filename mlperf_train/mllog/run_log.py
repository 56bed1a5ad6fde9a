"""Write one run's log. The engine calls this class itself, and a user's loop through loop/log.py."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from enum import Enum
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any

from mlperf_train.errors import first_line
from mlperf_train.host.signal_watch import on_stop_signal
from mlperf_train.host.signals import Stopped
from mlperf_train.mllog.markers import OVERLAPPING, Markers
from mlperf_train.mllog.numbering import claim_index, log_path
from mlperf_train.mllog.ranks import Ranks

_REASON_CHARACTERS = 1000
SUBMISSION = {"division": "open", "org": "unknown", "platform": "unknown", "status": "onprem"}
_WITH_POSITION = (
    *("run_resume", "block_start", "tracked_stats", "block_stop"),
    *("eval_start", "eval_accuracy", "eval_stop", "run_stop"),
)


class Cause(Enum):
    """Why a run was aborted, as the `cause` of its `run_stop`."""

    TARGET_MISSED = "target_missed"
    DIVERGED = "diverged"
    SIGNAL = "signal"
    ERROR = "error"


class RunLog:
    """A context manager that gives the log a `run_stop` however its block ends, short of SIGKILL.

    Every rank makes the same calls, and only rank 0 writes. `index` appends to that log in place of the next free one.
    That one is taken when initialisation ends, since a process may not know its rank before.
    `cache_clear` says whether the page cache was dropped, or for each node by which method.
    `overlaps` lets a block start before the result of the evaluation before it.
    """

    def __init__(
        self,
        logdir: str | PathLike[str],
        *,
        name: str,
        metric: str,
        target: float | None,
        higher_is_better: bool,
        global_batch_size: int,
        runs: int | None = None,
        hyperparameters: Mapping[str, Any] | None = None,
        submission: Mapping[str, str] | None = None,
        cache_clear: bool | Sequence[str | None] = False,
        ranks: Ranks | None = None,
        index: int | None = None,
        overlaps: bool = False,
    ) -> None:
        self.path: Path | None = None
        self.started = self.reached = self._is_handed_over = False
        # It returns how far training is, for the metadata of every record from `block_start` to `run_stop`.
        self.position: Callable[[], dict[str, float]] = lambda: self._position
        self._position: dict[str, float] = {"samples_count": 0, "epoch_num": 0}
        self._logdir, self._index, self._ranks = Path(logdir), index, ranks or Ranks()
        self._follows = OVERLAPPING if overlaps else None
        self._target, self._higher_is_better = target, higher_is_better
        self._cache_clear, self._hyperparameters = cache_clear, dict(hyperparameters or {})
        self._header = {
            "submission_benchmark": name,
            **{f"submission_{key}": value for key, value in (SUBMISSION | dict(submission or {})).items()},
            "scoring": {"metric": metric, "higher_is_better": higher_is_better, "runs": runs},
            **({} if target is None else {"quality_target": target}),
            "global_batch_size": global_batch_size,
        }

    def __enter__(self) -> "RunLog":
        with ExitStack() as resources:
            markers = Markers(self._choose_path, defer=self._index is None, follows=self._follows)
            self._markers = resources.enter_context(closing(markers))
            self._hear_signals = resources.enter_context(on_stop_signal(self._abort_for))
            resources.push(self._end)
            self._write_header()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)

    def start(self) -> None:
        """Start the clock. Everything before this is initialisation."""
        self._start("run_start")

    def resume(self, step: int, checkpoint_ms: int) -> None:
        """Continue an interrupted run in place of `start`, with the state that it had at the time `checkpoint_ms`."""
        self._start("run_resume", step=step, checkpoint_ms=checkpoint_ms)

    def evaluating(self, *, samples: int, epoch: float | None = None) -> None:
        """Mark the start of an evaluation. Without this call, its time is logged as training."""
        self._ranks.wait()
        self._move_to(samples, epoch)
        self.write("block_stop")
        self.write("eval_start")

    def evaluated(self, quality: float) -> bool:
        """End the evaluation with rank 0's result, and return whether the run is over."""
        self._ranks.wait()
        quality = self._agreed(quality)
        self.write("eval_accuracy", quality)
        self.write("eval_stop")
        if not math.isfinite(quality):
            self.abort(Cause.DIVERGED, f"the evaluation gives {quality}")
            return True
        self.reached = self._reaches(quality)
        if self.reached:
            self.write("run_stop", status="success")
        self.write("block_start")
        return self.reached

    def trained(self, loss: float, *, samples: int, epoch: float | None = None) -> bool:
        """Log rank 0's training loss, and return whether the run is over."""
        self._move_to(samples, epoch)
        if not math.isfinite(loss := self._agreed(loss)):
            self.abort(Cause.DIVERGED, f"the loss is {loss} after {samples} samples")
            return True
        self.write("tracked_stats", {"train_loss": loss})
        return False

    def write(self, key: str, value: Any = None, **metadata: Any) -> None:
        self._markers.write(key, value, metadata | self.position() if key in _WITH_POSITION else metadata)

    def abort(self, cause: Cause, reason: str) -> None:
        self.write("run_stop", status="aborted", reason=reason[:_REASON_CHARACTERS], cause=cause.value)

    def hand_over(self) -> None:
        """Write nothing more, and no `run_stop`. The engine's offline evaluation ends the log."""
        self._is_handed_over = True
        self._markers.close()

    def _choose_path(self) -> Path | None:
        if self._ranks.rank == 0:
            self._logdir.mkdir(parents=True, exist_ok=True)
            self.path = log_path(self._logdir, claim_index(self._logdir) if self._index is None else self._index)
        return self.path

    def _write_header(self) -> None:
        if isinstance(self._cache_clear, bool):
            self.write("cache_clear", self._cache_clear)
        else:
            for node, method in enumerate(self._cache_clear):
                self.write("cache_clear", method is not None, node=node, **({"method": method} if method else {}))
        self.write("init_start")
        for key, value in self._header.items():
            self.write(key, value)
        for key, value in self._hyperparameters.items():
            self.write(key, value, hyperparameter=True)

    def _start(self, marker: str, **metadata: Any) -> None:
        self._ranks.wait()
        self.write("init_stop")
        self.write(marker, **metadata)
        self.started = True
        self._ranks.wait()  # No rank opens the data before the marker is written.
        self.write("block_start")

    def _move_to(self, samples: int, epoch: float | None) -> None:
        self._position = {"samples_count": samples, "epoch_num": samples if epoch is None else epoch}

    def _agreed(self, value: float) -> float:
        """Return rank 0's value, or NaN if a signal has ended its log. Only this decides, so all ranks stop at once."""
        self._hear_signals()
        return self._ranks.of_rank_0(math.nan if self._markers.last == "run_stop" else value)

    def _reaches(self, quality: float) -> bool:
        if self._target is None:
            return False
        return quality >= self._target if self._higher_is_better else quality <= self._target

    def _end(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._is_handed_over:
            return
        self._hear_signals()  # A signal is the cause, even if its handler has raised something else.
        if isinstance(error, SystemExit):
            self.abort(Cause.ERROR, f"sys.exit({error.code!r})")
        elif error and not isinstance(error, GeneratorExit):
            self._abort_for(error)
        self.abort(Cause.TARGET_MISSED, "target missed" if self.started else "the clock was never started")

    def _abort_for(self, error: BaseException) -> None:
        self.abort(Cause.SIGNAL if isinstance(error, Stopped | KeyboardInterrupt) else Cause.ERROR, first_line(error))
