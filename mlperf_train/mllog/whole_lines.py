"""Append to a file without ever leaving half a record in it."""

import os
from contextlib import suppress
from pathlib import Path


class WholeLines:
    """After one write error, every later write fails too, so that no log has a gap."""

    def __init__(self, path: Path) -> None:
        _drop_torn_line(path)
        self._file = path.open("ab", buffering=0)
        self._failure: OSError | None = None

    def append(self, line: str) -> None:
        if self._failure:
            raise self._failure
        rest, length_before = f"{line}\n".encode("ascii"), self._file.tell()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._failure = OSError(error.errno, error.strerror, str(self._file.name))
            with suppress(OSError):
                self._file.truncate(length_before)
            raise self._failure from None

    def close(self) -> None:
        self._file.close()


def _drop_torn_line(path: Path) -> None:
    """A crash of the machine may have left half a record, which would spoil the next one."""
    if path.is_file() and not (content := path.read_bytes()).endswith(b"\n") and content:
        os.truncate(path, content.rfind(b"\n") + 1)
