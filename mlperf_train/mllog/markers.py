"""Append records to one log with MLCommons' encoder, and keep its markers in order."""

import logging
import math
import os
import re
import threading
from collections.abc import Callable, Mapping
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
MARKERS = frozenset(_FOLLOWS)
# Where training goes on beside an evaluation, its result arrives during the next block, or ends that block.
OVERLAPPING = _FOLLOWS | {
    "block_start": (*_FOLLOWS["block_start"], "eval_start"),
    "block_stop": ("block_start", "eval_stop"),
    "eval_accuracy": ("eval_start", "block_start", "block_stop"),
}


class _Lines(logging.Logger):
    """Collects what the encoder logs. No handler is involved, since a program may disable or close them all."""

    def __init__(self) -> None:
        super().__init__(__name__)
        self.pending: list[str] = []

    def log(self, level: int, msg: object, *_: object, **__: object) -> None:
        if level == logging.ERROR:
            raise ValueError(str(msg).strip())
        if level == logging.INFO:  # Within a record, JSON's escape keeps the marker from starting another.
            self.pending.append(re.sub("(?<=.):::MLL", r"\\u003a::MLL", str(msg)))


class Markers:
    """`choose_path` returns the log, or None to check the order and write nothing.

    With `defer`, it is called when initialisation ends, and the records until then wait in memory.
    """

    def __init__(
        self, choose_path: Callable[[], Path | None], defer: bool, follows: Mapping[str, tuple] | None = None
    ) -> None:
        self._follows = follows or _FOLLOWS
        self.last: str | None = None
        self._choose_path: Callable[[], Path | None] | None = choose_path
        self._file: WholeLines | None = None
        self._process, self._lines = os.getpid(), _Lines()
        self._lock = threading.RLock()  # A signal ends the log from another thread.
        self._mllogger = MLLogger(self._lines, default_stack_offset=3, root_dir=_SOURCE_ROOT)
        if not defer:
            self._open()

    def write(self, key: str, value: Any, metadata: dict[str, Any], time_ms: int | None = None) -> None:
        """Write a record. After `run_stop`, every key but `device_energy` is dropped, and in a forked child all are."""
        if os.getpid() != self._process:
            return
        ends = {"start": self._mllogger.start, "stop": self._mllogger.end} if key in MARKERS else {}
        encode = ends.get(key.rpartition("_")[2], self._mllogger.event)
        if isinstance(value, float) and not math.isfinite(value):
            value = None  # JSON has no NaN.
        with self._lock:
            if self.last == "run_stop" and key != "device_energy":
                return
            if key in self._follows and self.last not in self._follows[key] and metadata.get("status") != "aborted":
                raise RuntimeError(f"{key} cannot follow {self.last or 'the start of a log'}")
            if key in ("init_stop", "run_stop"):
                self._open()
            if self._file or self._choose_path:
                encode(key, value, metadata, time_ms=time_ms)
            while self._file and self._lines.pending:
                self._file.append(self._lines.pending.pop(0))
            if key in _FOLLOWS:
                self.last = key

    def close(self) -> None:
        if os.getpid() != self._process:  # A forked child may have inherited the lock while it was held.
            return
        with self._lock:
            file, self._file, self._choose_path = self._file, None, None
            if file:
                file.close()

    def _open(self) -> None:
        choose_path, self._choose_path = self._choose_path, None
        if choose_path and (path := choose_path()):
            self._file = WholeLines(path)
