"""Read a list of checksums in the format of md5sum."""

import re
from pathlib import PurePosixPath

from mlperf_train.errors import InputError

_LINE = re.compile(r"(?:\s*([0-9a-fA-F]{32})| {32})[ \t]+\*?(.+)")


def parse_list(text: str, origin: str) -> dict[str, str]:
    """Return the MD5 of each relative path. It is empty where the list has 32 blanks, as for a file of terabytes."""
    checksums = {}
    for number, line in enumerate(map(str.rstrip, text.splitlines()), 1):
        if not line:
            continue
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"line {number} of {origin} is not an MD5 followed by a path")
        path = PurePosixPath(match[2])
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"line {number} of {origin} names a path outside its folder: {match[2][:200]}")
        checksums[str(path)] = (match[1] or "").lower()
    return checksums
