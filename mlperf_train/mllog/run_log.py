"""Write one run's log with MLCommons' encoder. No other code writes markers."""

import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

from mlperf_train.errors import first_line
from mlperf_train.host.signals import Stopped, on_stop_signal
from mlperf_train.mllog.whole_lines import WholeLines

_SOURCE_ROOT = re.escape(str(Path(__file__).parents[2]))
# Each marker, and the markers that it may follow. An aborted `run_stop` may follow any.
_FOLLOWS = {
    "cache_clear": (None, "cache_clear"),
    "init_start": ("cache_clear",),
    "init_stop": ("init_start",),
    "run_start": ("init_stop",),
    "block_start": ("run_start", "block_stop", "eval_stop"),
    "block_stop": ("block_start",),
    "eval_start": ("block_stop",),
    "eval_accuracy": ("eval_start",),
    "eval_stop": ("eval_accuracy",),
    "run_stop": ("eval_stop",),
}
_WITH_POSITION = ("block_start", "tracked_stats", "block_stop", "eval_start", "eval_accuracy", "eval_stop", "run_stop")


class Cause(Enum):
    """Why a run was aborted, as the `cause` of its `run_stop`."""

    TARGET_MISSED = "target_missed"
    DIVERGED = "diverged"
    SIGNAL = "signal"
    ERROR = "error"


class RunLog:
    """Appends records to `path`. Every rank but rank 0 passes None, and writes nothing.

    `position` returns how far training is. It goes into the metadata of every record from `block_start` to `run_stop`.
    """

    def __init__(self, path: Path | None, position: Callable[[], dict[str, float]]) -> None:
        self._handler, self._position = WholeLines(path) if path else None, position
        self._last_marker: str | None = None
        self._lock = threading.RLock()  # A signal ends the log from another thread.
        logger = logging.Logger("mlperf_train.mllog")  # It is unregistered, so that no other logging can reach it.
        if self._handler:
            logger.addHandler(self._handler)
        self._mllogger = MLLogger(logger, default_stack_offset=2, root_dir=_SOURCE_ROOT)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Give the log a `run_stop` however the block ends, short of SIGKILL, and then close the log."""
        try:
            with on_stop_signal(self._abort_for):
                try:
                    yield
                except BaseException as error:
                    self._abort_for(error)
                    raise
        finally:
            with self._lock:
                handler, self._handler = self._handler, None
                if handler:
                    handler.close()

    def write(self, key: str, value: Any = None, **metadata: Any) -> None:
        """Write a record. After `run_stop`, every key but `device_energy` is dropped."""
        mllogger = self._mllogger
        emit = mllogger.start if key.endswith("_start") else mllogger.end if key.endswith("_stop") else mllogger.event
        if isinstance(value, float) and not math.isfinite(value):
            value = None  # JSON has no NaN.
        with self._lock:
            if self._last_marker == "run_stop" and key != "device_energy":
                return
            if key in _FOLLOWS and self._last_marker not in _FOLLOWS[key] and metadata.get("status") != "aborted":
                raise RuntimeError(f"{key} cannot follow {self._last_marker or 'the start of a log'}")
            if key in _WITH_POSITION:
                metadata |= self._position()
            if self._handler:
                emit(key, value, metadata)
                if self._handler.failure:
                    raise self._handler.failure
            if key in _FOLLOWS:
                self._last_marker = key

    def abort(self, cause: Cause, reason: str) -> None:
        self.write("run_stop", status="aborted", reason=reason, cause=cause.value)

    def _abort_for(self, error: BaseException) -> None:
        self.abort(Cause.SIGNAL if isinstance(error, Stopped | KeyboardInterrupt) else Cause.ERROR, first_line(error))
