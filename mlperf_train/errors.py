"""Errors that the user sees as one message, without a traceback, and output to standard error."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from traceback import walk_tb

_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:")
_LFS_POINTER_BYTES = 1024  # The specification limits a pointer to this size.
_LIBRARIES = ("mlperf_train", "__main__", "torch", "numpy", "deepspeed")


class InputError(Exception):
    """The user's settings, data, weights or machine cannot do what was asked."""


class SettingError(InputError):
    """A setting has an invalid value. `names` are the settings that the message mentions."""

    def __init__(self, message: str, *names: str) -> None:
        super().__init__(message)
        self.names = names


class BenchmarkError(InputError):
    """A user's benchmark has failed. The message names it."""


class NoAnswer(Exception):
    """The input is valid, but the question cannot be answered from it."""


@contextmanager
def reading(what: object, *files: Path) -> Iterator[None]:
    """Turn any exception into an InputError that names the file. Each parser has its own types for damaged input.

    If `what` is a description and not a path, pass the files that are read as `files`.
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


@contextmanager
def users_code(benchmark: str, among_ours: bool = False) -> Iterator[None]:
    """Turn an exception into a message that names the user's benchmark and line, except in Python's development mode.

    With `among_ours`, the block also runs code of ours, whose own InputError and OSError pass.
    """
    try:
        yield
    except InputError as error:
        if among_ours or isinstance(error, BenchmarkError):
            raise
        raise BenchmarkError(f"the benchmark {benchmark}: {error}") from error
    except (Exception, SystemExit) as error:
        place = _users_line(error)
        if sys.flags.dev_mode or (among_ours and isinstance(error, OSError) and not place):
            raise
        cause = ": ".join(dict.fromkeys([type(error).__name__, first_line(error).rstrip(".")]))
        message = f"the benchmark {benchmark} failed{place}: {cause}. PYTHONDEVMODE=1 shows the traceback."
        raise BenchmarkError(message) from error


def _users_line(error: BaseException) -> str:
    """Find the innermost frame in the first package that is not a known library, or in a file that is not installed."""
    if isinstance(error, SyntaxError) and error.filename:
        return f" at {error.filename}:{error.lineno}"
    frames = [
        (package, frame.f_code.co_filename, line)
        for frame, line in walk_tb(error.__traceback__)
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) not in _LIBRARIES
        and package not in sys.stdlib_module_names
        and not frame.f_code.co_filename.startswith("<")
    ]
    own = [f" at {file}:{line}" for name, file, line in frames if name == frames[0][0] or "-packages/" not in file]
    return own[-1] if own else ""


def refuse_lfs_pointer(path: Path) -> None:
    """Raise InputError if `path` is a pointer, which a clone made without Git LFS has in place of each large file."""
    with suppress(OSError, ValueError):
        if path.is_file() and path.stat().st_size <= _LFS_POINTER_BYTES and is_lfs_pointer(path.read_bytes()):
            raise lfs_pointer_error(path)


def is_lfs_pointer(head: bytes) -> bool:
    """Test `head`, which is a file's content or its first kilobyte."""
    return _LFS_POINTER.match(head) is not None


def lfs_pointer_error(what: object) -> InputError:
    return InputError(f"{what} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Escape control characters, so that text from users' files cannot act on the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def note(message: str) -> None:
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # One write keeps ranks from interleaving.
