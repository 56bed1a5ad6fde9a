"""Report files that may be logs but are in no set. The Python API issues a `UserWarning` for each."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlperf_train.errors import note


class Skipped(UserWarning):
    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(f"skipped {file}: {reason}")
        self.file, self.reason = file, reason

    def fields(self) -> dict[str, str]:
        return {"file": str(self.file), "reason": self.reason}


def skip(file: Path, reason: str) -> None:
    warnings.warn(Skipped(file, reason), stacklevel=2)


@contextmanager
def collected() -> Iterator[list[Skipped]]:
    """Yield a list that collects each skipped file once. Other warnings go to standard error."""
    found: list[Skipped] = []
    seen: set[str] = set()

    def collect(message: Warning | str, *_: object, **__: object) -> None:
        if not isinstance(message, Skipped):
            note(f"mlperf-score: warning: {message}")
        elif str(message) not in seen:
            seen.add(str(message))
            found.append(message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", Skipped)
        warnings.showwarning = collect
        yield found


def skipped_lines(skipped: Sequence[Skipped]) -> Iterator[str]:
    """Yield one line for each folder and reason."""
    names = defaultdict(list)
    for each in skipped:
        names[each.file.parent, each.reason].append(each.file.name)
    for (folder, reason), (first, *others) in names.items():
        yield f"skipped {', '.join([str(folder / first), *others])}: {reason}"
