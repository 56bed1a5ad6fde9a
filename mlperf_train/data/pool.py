"""Run one job per file, on all cores if there is enough data."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from mlperf_train.errors import InputError
from mlperf_train.host.cache import entry_for, write_entry
from mlperf_train.parallel.placement import Placement

T = TypeVar("T")
R = TypeVar("R")
Index = np.ndarray

_MIN_POOL_BYTES = 1 << 30  # Less data does not repay the seconds that each process spends on imports.


def map_files(job: Callable[[T], R], items: Sequence[T], size: int, description: str) -> list[R]:
    """Return the result of `job` for each item, in order. `size` is the items' total size in bytes."""
    if size < _MIN_POOL_BYTES or len(items) < 2:
        return [job(item) for item in items]
    console = Console(stderr=True)
    workers, context = min(len(items), Placement().cores), multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker)
    try:
        return list(track(pool.map(job, items), description, total=len(items), console=console))
    except BrokenProcessPool:
        raise InputError(
            f"one of the {workers} worker processes was killed while {description}, most likely for lack of memory. "
            "Run the command again with more memory, or on fewer cores (with taskset, or srun -c)."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def cached_indexes(build: Callable[[Path], Index], paths: Sequence[Path], kind: str, stride: int) -> dict[Path, Index]:
    """Return each file's int64 index from the user cache. Missing indexes are built and cached."""
    entries = {path: entry_for(kind, [path], f"stride {stride}") for path in paths}
    indexes = {path: np.fromfile(entry, np.int64) for path, entry in entries.items() if entry.is_file()}
    new = [path for path in paths if path not in indexes]
    size = sum(path.stat().st_size for path in new)
    for path, index in zip(new, map_files(build, new, size, "indexing"), strict=True):
        indexes[path] = index
        write_entry(entries[path], index.tobytes())
    return indexes


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends the worker at once, without a traceback.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The workers of a killed process would otherwise wait for their next job for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
