"""Read the files in DATADIR from all nodes at once. Nothing is written there."""

import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from mlperf_train.commands.qualify.devices import DEADLINE, Texts
from mlperf_train.commands.qualify.inspection import Inspection, Skipped
from mlperf_train.commands.qualify.meeting import Message
from mlperf_train.commands.qualify.readings import reading, readings_of
from mlperf_train.commands.qualify.suspects import answered, examine
from mlperf_train.commands.qualify.workloads import needed_read_rates
from mlperf_train.errors import InputError
from mlperf_train.errors import reading as reading_file
from mlperf_train.parallel.placement import Placement
from mlperf_train.score.qualification.result import Figure, Threshold

_RATE = "read rate"
_THREADS, _PIECE_BYTES, _BLOCK_BYTES = 16, 2**24, 2**22
_MOST_FILES, _MOST_PIECES_OF_A_FILE = 100_000, 4096
_LEAST_BYTES = 2**25
_PARTS = 8
THRESHOLDS = [
    Threshold(
        "storage need",
        "a warning below a benchmark's need",
        "The need is an estimate: the rate of samples times the size of a decoded one, with no cache.",
    )
]


def measure(placement: Placement, texts: Texts, folder: str, seconds: float) -> Message:
    if not Path(folder).is_dir():
        raise InputError(f"DATADIR={folder} is not a folder on this node")
    shuffler = random.Random()  # Each node and each repeat reads other pieces, as far as the folder allows.
    pieces = list(islice(_pieces(folder, shuffler, time.monotonic() + seconds), _MOST_FILES))
    shuffler.shuffle(pieces)
    began = time.monotonic()

    def read(own: list[tuple[str, int]]) -> list[tuple[float, int]]:
        done, block = [], bytearray(_BLOCK_BYTES)
        for path, offset in own:
            if time.monotonic() > began + seconds:
                break
            with reading_file(path), suppress(PermissionError, FileNotFoundError):
                size = _read_piece(path, offset, block)
                done.append((time.monotonic(), size))
        return done

    with ThreadPoolExecutor(_THREADS) as pool:
        events = [
            event for done in pool.map(read, (pieces[first::_THREADS] for first in range(_THREADS))) for event in done
        ]
    total, elapsed = sum(size for _, size in events), time.monotonic() - began
    if total < _LEAST_BYTES and elapsed < seconds:
        return {}
    rates = [total / elapsed / 1e9]
    if len(events) >= _PARTS * _THREADS:
        borders = pairwise(began + elapsed * part / _PARTS for part in range(_PARTS + 1))
        parts = [
            sum(size for at, size in events if start < at <= end) * _PARTS / elapsed / 1e9 for start, end in borders
        ]
        rates = parts if all(parts) else rates
    return {"readings": {_RATE: reading("storage", "GB/s", [max(rate, 1e-9) for rate in rates])}}


def _pieces(folder: str, shuffler: random.Random, deadline: float) -> Iterator[tuple[str, int]]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        shuffler.shuffle(folders)
        shuffler.shuffle(names)
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                offsets = range(0, path.stat().st_size if path.is_file() else 0, _PIECE_BYTES)
                yield from (
                    (str(path), at) for at in shuffler.sample(offsets, min(len(offsets), _MOST_PIECES_OF_A_FILE))
                )
            if time.monotonic() > deadline:
                return


def _read_piece(path: str, offset: int, block: bytearray) -> int:
    size = 0
    with Path(path).open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), offset, _PIECE_BYTES, os.POSIX_FADV_DONTNEED)
        file.seek(offset)
        while size < _PIECE_BYTES and (count := file.readinto(block)):
            size += count
    return size


def run(inspection: Inspection) -> None:
    folder, seconds = str(inspection.request.settings.datadir), 3 if inspection.on_cpu else 20
    task = inspection.task("storage", DEADLINE, once_per_node=True, folder=folder, seconds=seconds)
    outcomes = inspection.measure(task, inspection.each_node())
    examine(inspection, task, outcomes)
    # Only the first measurement had all nodes reading at once.
    rates = [readings_of(answer)[_RATE].middle for answer in answered(outcomes).values() if answer]
    if not rates:
        raise Skipped(f"no node could read {_LEAST_BYTES >> 20} MiB from DATADIR={folder}")
    for subject in (subject for subject, answer in answered(outcomes).items() if not answer):
        inspection.find("error", subject, f"it finds almost nothing to read in {folder}", "files", "none")
    total = float(f"{sum(rates):.4g}")
    inspection.result.figures.append(Figure("storage", f"{_RATE} of {len(rates)} node(s) together", "GB/s", total))
    needs = needed_read_rates(inspection, len(rates))
    for name, need in needs.items():
        inspection.result.figures.append(Figure("storage", f"need of {name}", "GB/s", need, higher_is_better=False))
        if total < need:
            message = f"{len(rates)} node(s) read {total:g} GB/s together, and {name} needs about {need:g}"
            inspection.find("warning", None, message, need, total)
    if not needs:
        inspection.remarks.append("no benchmark's need is known, since none was timed at its real shapes")
