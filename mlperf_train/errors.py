"""Faults that end in one message, and the words that go to standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """The user's settings, data, weights or machine cannot do what was asked."""


class NoAnswer(Exception):
    """The input was read, and does not allow what was asked."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name the file when a library fails on it. Each parser has its own exception types for damaged input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        raise InputError(f"cannot read {what}: {cause}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def printable(text: str) -> str:
    """Keep terminal escapes in users' text from acting on the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def note(message: str) -> None:
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # In one write, since ranks share the stream.
