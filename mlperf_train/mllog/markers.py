"""Append records to one log with MLCommons' encoder, and keep its markers in order."""

import logging
import math
import re
import threading
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

from mlperf_train.mllog.whole_lines import WholeLines

_SOURCE_ROOT = re.escape(str(Path(__file__).parents[2]))
# Each marker, and the markers that it may follow. An aborted `run_stop` may follow any.
_FOLLOWS = {
    "cache_clear": (None, "cache_clear"),
    "init_start": ("cache_clear",),
    "init_stop": ("init_start",),
    "run_start": ("init_stop",),
    "run_resume": ("init_stop",),
    "block_start": ("run_start", "run_resume", "block_stop", "eval_stop"),
    "block_stop": ("block_start",),
    "eval_start": ("block_stop", "run_resume"),
    "eval_accuracy": ("eval_start",),
    "eval_stop": ("eval_accuracy",),
    "run_stop": ("eval_stop",),
}


class Markers:
    """Without a path, it checks the order and writes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.last: str | None = None
        self._handler = WholeLines(path) if path else None
        self._lock = threading.RLock()  # A signal ends the log from another thread.
        logger = logging.Logger("mlperf_train.mllog")  # It is unregistered, so that no other logging can reach it.
        if self._handler:
            logger.addHandler(self._handler)
        self._mllogger = MLLogger(logger, default_stack_offset=3, root_dir=_SOURCE_ROOT)

    def write(self, key: str, value: Any, metadata: dict[str, Any]) -> None:
        """Write a record. After `run_stop`, every key but `device_energy` is dropped."""
        mllogger = self._mllogger
        emit = mllogger.start if key.endswith("_start") else mllogger.end if key.endswith("_stop") else mllogger.event
        if isinstance(value, float) and not math.isfinite(value):
            value = None  # JSON has no NaN.
        with self._lock:
            if self.last == "run_stop" and key != "device_energy":
                return
            if key in _FOLLOWS and self.last not in _FOLLOWS[key] and metadata.get("status") != "aborted":
                raise RuntimeError(f"{key} cannot follow {self.last or 'the start of a log'}")
            if self._handler:
                emit(key, value, metadata)
                if self._handler.failure:
                    raise self._handler.failure
            if key in _FOLLOWS:
                self.last = key

    def close(self) -> None:
        with self._lock:
            handler, self._handler = self._handler, None
            if handler:
                handler.close()
