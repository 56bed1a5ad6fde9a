"""A logging handler that never leaves half a record in a file."""

import logging
from contextlib import suppress
from pathlib import Path


class WholeLines(logging.Handler):
    """Appends each record at once. It stores a write error in `failure`, because `logging` would only print it."""

    failure: OSError | None = None

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("ab", buffering=0)

    def emit(self, record: logging.LogRecord) -> None:
        if self.failure:
            return
        rest, length_before = f"{record.getMessage()}\n".encode("ascii"), self._file.tell()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror, str(self._file.name))
            with suppress(OSError):
                self._file.truncate(length_before)

    def close(self) -> None:
        super().close()
        self._file.close()
