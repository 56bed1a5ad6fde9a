"""Clear the page cache, so that a run reads its data from storage as the rules require."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from mlperf_train.errors import InputError, reading

DROP_CACHES = Path("/proc/sys/vm/drop_caches")
_THREADS = 16  # A data set can have a million files, and on a network file system each open is a round trip.
_FILES_AT_ONCE = 4096


def clear_page_cache(data_files: Iterable[Path]) -> str:
    """Clear this node's whole cache as root, and otherwise evict the data files. Return the method, for the log."""
    os.sync()  # Neither method drops dirty pages.
    try:
        DROP_CACHES.write_text("3")
    except OSError:
        if not hasattr(os, "posix_fadvise"):
            raise InputError("CLEAR_CACHES=1 needs Linux: this system cannot evict a file from its cache") from None
        remaining = iter(data_files)
        with ThreadPoolExecutor(_THREADS) as pool:
            while files := list(islice(remaining, _FILES_AT_ONCE)):
                list(pool.map(_evict, (files[first::_THREADS] for first in range(_THREADS))))
        return "posix_fadvise"
    return "drop_caches"


def _evict(files: list[Path]) -> None:
    for path in files:
        with reading(path), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
