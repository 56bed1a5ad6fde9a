"""Look through a data folder."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from mlperf_train.errors import InputError, reading
from mlperf_train.host.cache import cache_root, remember

_NAMED_IN_A_MESSAGE = 5


def existing_datadir(datadir: Path | None, advice: str) -> Path:
    """`advice` says where the data comes from and how it is laid out."""
    if datadir is None:
        raise InputError(f"DATADIR is not set. {advice}")
    if not datadir.is_dir():
        raise InputError(f"DATADIR={datadir} is not a folder. {advice}")
    return datadir


def visible(folder: Path) -> list[Path]:
    """A folder's entries in order, less what archivers, editors and desktops leave behind."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def whole_series(paths: list[Path]) -> list[Path]:
    """Files named like `train-00003-of-01024` say how many there are, so a gap is an error."""
    series: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for path in paths:
        if match := re.fullmatch(r"(.*?)(\d+)([-_]of[-_])(\d+)(\.\w+)?", path.name):
            series[match[1], match[3], match[4]].add(int(match[2]))
    for (prefix, joint, total), numbers in series.items():
        if len(numbers) < int(total):
            gap = next(number for number in count(0 if int(total) not in numbers else 1) if number not in numbers)
            name = f"{prefix}{gap:0{len(total)}}{joint}{total}"
            raise InputError(f"{paths[0].parent} has {len(numbers)} of {int(total)} shards: {name} is missing")
    return paths


def listed(items: Sequence[object]) -> str:
    """For a message. It names the first few, and a file in the user cache that has them all."""
    first = "; ".join(map(str, items[:_NAMED_IN_A_MESSAGE]))
    if len(items) <= _NAMED_IN_A_MESSAGE:
        return first
    lines = os.fsencode("".join(f"{item}\n" for item in items))
    path = cache_root() / "lists" / f"{hashlib.sha256(lines).hexdigest()[:16]}.txt"
    remember(path, lines)
    return f"{first}; and {len(items) - _NAMED_IN_A_MESSAGE:,} more{f' (see {path})' * path.is_file()}"
