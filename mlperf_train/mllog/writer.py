"""One run's log file, written through MLCommons' own encoder."""

import logging
import math
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlperf_logging.mllog.mllog import MLLogger

_SOURCE_ROOT = re.escape(str(Path(__file__).parents[2]))


class _WholeRecords(logging.Handler):
    """Writes each record at once, and whole or not at all. It remembers a failure, which `logging` would only print."""

    failure: OSError | None = None

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("ab", buffering=0)

    def emit(self, record: logging.LogRecord) -> None:
        if self.failure:
            return
        rest, whole = f"{record.getMessage()}\n".encode("ascii"), self._file.tell()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror, str(self._file.name))
            with suppress(OSError):
                self._file.truncate(whole)

    def close(self) -> None:
        super().close()
        self._file.close()


class LogWriter:
    """Appends records to `path`. With no path, as on every rank but the first, it writes nothing.

    Only `device_energy` may follow `run_stop`. Any other record, a second `run_stop` too, is then dropped.
    """

    def __init__(self, path: Path | None) -> None:
        self._handler = _WholeRecords(path) if path else None
        self._stopped = False
        self._lock = threading.RLock()  # A signal ends the log from another thread.
        logger = logging.Logger("mlperf_train.mllog")  # Unregistered, so no other library's logging can reach it.
        if self._handler:
            logger.addHandler(self._handler)
        self._mllogger = MLLogger(logger, default_stack_offset=2, root_dir=_SOURCE_ROOT)

    def write(self, key: str, value: Any = None, **metadata: Any) -> None:
        emit = self._mllogger.event
        if key.endswith("_start"):
            emit = self._mllogger.start
        elif key.endswith("_stop"):
            emit = self._mllogger.end
        if isinstance(value, float) and not math.isfinite(value):
            value = None  # JSON has no NaN.
        with self._lock:
            if self._handler is None or (self._stopped and key != "device_energy"):
                return
            emit(key, value, metadata)
            if self._handler.failure:
                raise self._handler.failure
            self._stopped = self._stopped or key == "run_stop"

    def close(self) -> None:
        with self._lock:
            handler, self._handler = self._handler, None
            if handler:
                handler.close()
