"""A progress bar for bytes, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

Advance = Callable[[int], None]


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Advance]:
    columns = progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(description, progress.BarColumn(), *columns, console=Console(stderr=True))
    task = bar.add_task("", total=total)
    with bar:
        yield lambda size: bar.advance(task, size)
