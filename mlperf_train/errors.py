"""Faults that end in one message, and the words that go to standard error."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_LFS_POINTER_BYTES = 1024  # The format's limit.


class InputError(Exception):
    """The user's settings, data, weights or machine cannot do what was asked."""


class SettingError(InputError):
    """A setting has a value that cannot be used. `names` are the settings that the message shows."""

    def __init__(self, message: str, *names: str) -> None:
        super().__init__(message)
        self.names = names


class NoAnswer(Exception):
    """The input was read, and does not allow what was asked."""


@contextmanager
def reading(what: object, *files: Path) -> Iterator[None]:
    """Name the file when a library fails on it. Each parser has its own exception types for damaged input.

    `files` are those that are read, if `what` is a description and no path.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for file in files or [Path(str(what))]:
            refuse_lfs_pointer(file)
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise InputError(f"cannot read {what}: {cause}") from error


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS holds a few lines of text in place of each large file."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _LFS_POINTER_BYTES and is_lfs_pointer(path.read_bytes()):
            raise lfs_pointer_error(path)


def is_lfs_pointer(head: bytes) -> bool:
    """`head` is a file's content, or its first kilobyte."""
    return _LFS_POINTER.match(head) is not None


def lfs_pointer_error(what: object) -> InputError:
    return InputError(f"{what} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Keep terminal escapes in users' text from acting on the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def note(message: str) -> None:
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # In one write, since ranks share the stream.
