"""List and check the files of a data folder."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from mlperf_train.errors import InputError, reading
from mlperf_train.host.cache import cache_root, write_entry

_MAX_LISTED = 5


def existing_datadir(datadir: Path | None, advice: str) -> Path:
    """Return `datadir` if it is a folder. Otherwise raise an error with `advice` on how to get the data."""
    if datadir is None:
        raise InputError(f"DATADIR is not set. {advice}")
    if not datadir.is_dir():
        raise InputError(f"DATADIR={datadir} is not a folder. {advice}")
    return datadir


def visible(folder: Path) -> list[Path]:
    """Return the folder's sorted entries, without hidden files and macOS archive metadata."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def files_under(folder: Path, entered: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at any depth. Links are followed, unless they point to an ancestor.

    A cache inside the folder is left out, since it holds what was built from these files.
    """
    entered = (*entered, folder.resolve())
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.name == "lost+found" or (target := path.resolve()) == cache_root().resolve():
            continue
        elif not any(above.is_relative_to(target) for above in entered):
            yield from files_under(path, entered)


def complete_series(paths: list[Path]) -> list[Path]:
    """Return `paths`, after checking that no shard of a series such as `train-00003-of-01024` is missing."""
    series: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for path in paths:
        if match := re.fullmatch(r"(.*?)(\d+)([-_]of[-_])(\d+)(\.\w+)?", path.name):
            series[match[1], match[3], match[4]].add(int(match[2]))
    for (prefix, separator, total), numbers in series.items():
        if len(numbers) < int(total):
            gap = next(number for number in count(0 if int(total) not in numbers else 1) if number not in numbers)
            name = f"{prefix}{gap:0{len(total)}}{separator}{total}"
            raise InputError(f"{paths[0].parent} has {len(numbers)} of {int(total)} shards: {name} is missing")
    return paths


def listed(items: Sequence[object]) -> str:
    """Format the first few items for a message. A longer list is saved in the user cache, and its path is added."""
    first = "; ".join(map(str, items[:_MAX_LISTED]))
    if len(items) <= _MAX_LISTED:
        return first
    lines = os.fsencode("".join(f"{item}\n" for item in items))
    path = cache_root() / "lists" / f"{hashlib.sha256(lines).hexdigest()[:16]}.txt"
    write_entry(path, lines)
    return f"{first}; and {len(items) - _MAX_LISTED:,} more{f' (see {path})' * path.is_file()}"
