"""List the files of uncompressed tar archives, and of the tar archives inside them, so that they can be read in place.

Only headers are read, and the lists are cached.
"""

import os
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.data.pool import cached_indexes, map_files
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

Member = tuple[int, int, bytes]  # The offset and size of a file's content, and its name.

_MAX_PADDING = 4 << 20  # Writers pad an archive with zeros to whole records, which are 10 KiB by default.


def list_members(paths: Sequence[Path]) -> dict[Path, np.ndarray]:
    """Return the "offset", "size" and "name" of each archive's files. An inner archive is a folder `NAME.tar/`."""
    indexes = cached_indexes(_build_index, paths, "tar", stride=1)
    return {path: index[1:].view(_row(int(index[0]))) for path, index in indexes.items()}


def read_members(path: Path) -> list[Member]:
    """List one archive's files, without the cache."""
    return _members(path, (0, path.stat().st_size, b""))


def _row(name_words: int) -> np.dtype:
    return np.dtype([("offset", "i8"), ("size", "i8"), ("name", f"S{8 * name_words}")])


def _build_index(path: Path) -> np.ndarray:
    """Return the number of 64-bit words in a name, followed by the rows."""
    size = path.stat().st_size
    outer = _members(path, (0, size, b""))
    archives = [member for member in outer if _is_archive(member[2])]
    tables = [_table([member for member in outer if not _is_archive(member[2])])]
    tables += map_files(partial(_inner_table, path), archives, size, f"indexing {path.name}")
    name_words = max(table.dtype["name"].itemsize for table in tables) // 8
    return np.append(name_words, np.concatenate([table.astype(_row(name_words)) for table in tables]).view(np.int64))


def _is_archive(name: bytes) -> bool:
    return name.lower().endswith(b".tar") and not name.rpartition(b"/")[2].startswith(b".")


def _inner_table(path: Path, archive: Member) -> np.ndarray:
    return _table([(offset, size, archive[2] + b"/" + name) for offset, size, name in _members(path, archive)])


def _table(members: list[Member]) -> np.ndarray:
    return np.array(members, _row(max((len(name) for *_, name in members), default=0) // 8 + 1))


def _members(path: Path, archive: Member) -> list[Member]:
    start, size, name = archive
    where, end = f"{os.fsdecode(name)} in {path}" if name else path, start + size
    members, after = [], start
    with reading(path), path.open("rb", buffering=0) as file:
        file.seek(start)
        try:
            for member in tarfile.TarFile(fileobj=file):
                after = member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
                if after >= end:
                    break
                if member.isreg() and not member.issparse():
                    members.append((member.offset_data, member.size, os.fsencode(member.name)))
                elif not member.isdir():
                    raise InputError(f"{member.name} in {where} is a link or a special file: unpack the archive")
        except tarfile.TarError:
            if after == start:
                refuse_lfs_pointer(path)
                raise InputError(f"{where} is not an uncompressed tar archive") from None
        # tarfile takes a damaged header, or the zeros that an unfinished download leaves, for the archive's end.
        if end - after < tarfile.BLOCKSIZE:
            raise InputError(f"{where} is truncated: it ends after {size:,} bytes, without an end marker")
        if end - after > _MAX_PADDING or any(os.pread(file.fileno(), end - after, after)):
            raise InputError(f"{where} is damaged or incomplete at byte {after - start:,} of {size:,}")
    if not members:
        raise InputError(f"{where} holds no files: it is empty, or an incomplete download")
    return members
