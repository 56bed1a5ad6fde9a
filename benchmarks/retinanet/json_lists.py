"""Read the lists of a JSON object one item at a time, for files that are too large to load."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mlperf_train.host.text import encoding_of

_BLOCK = 1 << 20
_LONGEST_ITEM = 1 << 26
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        encoding = encoding_of(file.read(2))
    return path.open(encoding=encoding, errors="surrogateescape", newline="")


def list_items(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Yield the key, the index and the value of each item of each list. Raise ValueError if the file is not JSON."""
    with open_text(path) as file:
        text = _Text(file)
        for _ in text.members("{", "}"):
            key = text.value()
            text.take(":")
            if text.peek() == "[":
                yield from ((key, index, text.value()) for index, _ in enumerate(text.members("[", "]")))
            else:
                text.value()
        if text.peek():
            raise text.error("there is more after the end of the JSON object")


class _Text:
    """A window that moves through the file."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._window, self._at, self._lines_before = file, "", 0, 0

    def peek(self) -> str:
        while not (match := _NOT_SPACE.search(self._window, self._at)):
            self._at = len(self._window)
            if not self._extend():
                return ""
        self._at = match.start()
        return match[0]

    def take(self, *wanted: str) -> str:
        if (found := self.peek()) not in wanted:
            raise self.error(f"expected {' or '.join(wanted)}" if found else "the file is truncated")
        self._at += 1
        return found

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at each member of a list or object, which the caller must read."""
        self.take(opening)
        separator = self.take(closing) if self.peek() == closing else ","
        while separator == ",":
            yield
            separator = self.take(",", closing)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                if len(self._window) - self._at > _LONGEST_ITEM or not self._extend():
                    self._at = error.pos
                    raise self.error(f"it is truncated or not JSON ({error.msg})") from None
            else:
                if end + 2 < len(self._window) or not self._extend():  # A number may go on, as with "e+5".
                    self._at = end
                    return value

    def error(self, problem: str) -> ValueError:
        line = 1 + self._lines_before + self._window.count("\n", 0, self._at)
        return ValueError(f"line {line:,}: {problem}")

    def _extend(self) -> bool:
        if not (block := self._file.read(max(_BLOCK, len(self._window) - self._at))):
            return False
        self._lines_before += self._window.count("\n", 0, self._at)
        self._window, self._at = self._window[self._at :] + block, 0
        return True
