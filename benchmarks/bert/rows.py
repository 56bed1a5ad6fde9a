"""The packed rows that a run trains on: those in DATADIR, or those that `prepare` makes."""

import io
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.columns import write_varlength
from mlperf_train.benchmarks.bert.packed import FIELDS, NVIDIA_FIELDS, PackedFile, PackedShard
from mlperf_train.benchmarks.bert.packing import pack
from mlperf_train.benchmarks.bert.shapes import MASKED_FRACTION, ROW_COUNTS_AS
from mlperf_train.data.conversion import folder_advice, require_space
from mlperf_train.data.pool import map_files
from mlperf_train.data.split import Shard, Split, read_through
from mlperf_train.errors import note
from mlperf_train.host.cache import derived_folder, locked
from mlperf_train.host.writing import drafted, write_file, writing

_VERSION = 2  # Increase this when the same samples would produce different files.
_MAX_IN_A_PART = 1 << 16  # The most samples in one output file. A process holds one such part, in about 0.4 GB.
_BLOCK = 256  # A part takes about this many neighbouring samples from each place.
_TOLERANCE = 0.03  # The allowed relative error in the mean samples per row, as in the scorer's cadence check.
_INDEX = "index.json"
_DTYPES = {"tokens": np.int32, "segments": np.int16, "masked": np.int32, "labels": np.int32, "next_sentence": np.int8}


@dataclass(frozen=True)
class Rows:
    split: Split
    samples_in_a_row: float = ROW_COUNTS_AS  # The actual mean.
    max_masked: int = 0  # The largest number of masked words in a row.

    @property
    def has_nominal_density(self) -> bool:
        """Return whether rows average about two samples. If not, the logged global batch size would be wrong."""
        return abs(self.samples_in_a_row / ROW_COUNTS_AS - 1) <= _TOLERANCE


@dataclass(frozen=True)
class _Part:
    """Some blocks of samples, each as its shards and its indices in them, and the file for their rows."""

    path: Path
    number: int
    blocks: list[tuple[list[Shard], range]]
    positions: int


def rows_in(files: Sequence[PackedFile]) -> Rows:
    split = Split([PackedShard(file.path, ROW_COUNTS_AS * file.rows, file.fields) for file in files])
    mean = sum(file.count for file in files) / max(1, sum(file.rows for file in files))
    return Rows(split, mean, max(file.max_masked for file in files))


def cached_rows(files: Sequence[Path], positions: int) -> Rows | None:
    """Return the rows that `make_rows` has cached for these files, if they are complete. No data file is opened."""
    folder = _folder(files, positions)
    with suppress(OSError, ValueError):
        index = json.loads((folder / _INDEX).read_text())
        rows = _indexed(folder, index)
        stored = ((folder / part["name"]).stat().st_size == part["bytes"] for part in index["parts"])
        if not rows.has_nominal_density or all(stored):
            return rows
    return None


def make_rows(train: Split, positions: int) -> Rows:
    """Pack verified samples, beside a download or else in the user cache. Finished parts are reused."""
    files = [shard.path for shard in train.shards]
    folder = _folder(files, positions)
    if rows := cached_rows(files, positions):
        return rows
    with writing(folder, folder_advice(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(Path(f"{folder}.lock"), f"packing the same samples into {folder}"):
            return cached_rows(files, positions) or _pack_all(train, folder, positions)


def _folder(files: Sequence[Path], positions: int) -> Path:
    """Return the rows' folder. Links are not resolved, since a container mounts DATADIR under the path as given."""
    files = [Path(os.path.normpath(file)) for file in files]
    return derived_folder("packed", files, f"{_VERSION} {positions}", files[0].parent)


def _pack_all(train: Split, folder: Path, positions: int) -> Rows:
    for draft in filter(Path.is_dir, list(folder.iterdir())):  # A killed process left these.
        shutil.rmtree(draft, ignore_errors=True)
    parts = _parts(train, folder, positions)
    missing = [part for part in parts if not _is_complete(part.path)]
    samples = sum(len(indices) for part in missing for _, indices in part.blocks)
    # A position takes 3 bytes for its token and segment id, a masked word 4, and each of a row's HDF5 lists about 40.
    row_bytes = positions * (3 + 4 * MASKED_FRACTION) + 40 * len(NVIDIA_FIELDS)
    needed = samples * row_bytes / ROW_COUNTS_AS
    require_space(folder, needed, "to pack the rows", "PACKED_ROWS=0 with CUDA_GRAPHS=0 trains without them.")
    note(f"packing {samples:,} samples into about {needed / 1e9:,.3g} GB in {folder}")
    size = sum(shard.path.stat().st_size for shard in train.shards) * samples // len(train)
    map_files(_write_part, missing, size, "packing")
    described = [_describe(part.path) for part in parts]
    index = {"source": str(train.shards[0].path.parent), "samples": len(train), "parts": described}
    write_file(folder / _INDEX, json.dumps(index, indent=1).encode())
    if not (rows := _indexed(folder, index)).has_nominal_density:  # No run will use them. The index records why.
        for part in parts:
            part.path.unlink()
    return rows


def _indexed(folder: Path, index: dict[str, Any]) -> Rows:
    parts = index["parts"]
    split = Split([PackedShard(folder / part["name"], ROW_COUNTS_AS * part["rows"], NVIDIA_FIELDS) for part in parts])
    return Rows(split, index["samples"] / sum(part["rows"] for part in parts), max(part["words"] for part in parts))


def _parts(train: Split, folder: Path, positions: int) -> list[_Part]:
    """Cut the split into equal blocks, and deal them to the parts in turn, so that each part is a fair sample of it.

    The first files of the official text hold long articles and the last ones short articles. A part made from one file
    would lack the short samples that fill rows, or the long ones.
    """
    count = -(-len(train) // _MAX_IN_A_PART)
    cuts = count * max(1, len(train) // count // _BLOCK)
    parts = [_Part(folder / f"part_{at:05}_of_{count:05}.hdf5", at, [], positions) for at in range(count)]
    for number, (start, stop) in enumerate(pairwise(len(train) * cut // cuts for cut in range(cuts + 1))):
        first, last = np.searchsorted(train.starts, [start, stop - 1], side="right") - 1
        before = int(train.starts[first])
        parts[number % count].blocks.append((train.shards[first : last + 1], range(start - before, stop - before)))
    return parts


def _is_complete(path: Path) -> bool:
    with suppress(OSError, KeyError):  # HDF5 rejects a file that is shorter than its header says.
        return bool(_describe(path))
    return False


def _describe(path: Path) -> dict[str, Any]:
    with h5py.File(path, locking=False) as file:
        rows, words = len(file["input_ids"]), int(file.attrs["most_words"])
    return {"name": path.name, "bytes": path.stat().st_size, "rows": rows, "words": words}


def _write_part(part: _Part) -> None:
    """Pack and write one part. The file is built in memory, since HDF5 cannot recover from a full disk."""
    samples: dict[str, list[np.ndarray]] = {name: [] for name in _DTYPES}
    for sample in chain.from_iterable(starmap(read_through, part.blocks)):
        for name, dtype in _DTYPES.items():  # Copying frees the padded arrays that the samples were sliced from.
            samples[name].append(np.array(sample[name], dtype, ndmin=1))
    lengths, words = (np.array(list(map(len, samples[name]))) for name in ("tokens", "masked"))
    rows = pack(lengths, part.positions, np.random.default_rng(part.number))
    for row in rows:
        for number, first in zip(row, accumulate(lengths[row], initial=0), strict=False):
            samples["masked"][number] += first
    content = io.BytesIO()
    with h5py.File(content, "w") as file:
        for name, field in zip(FIELDS, _DTYPES, strict=True):
            write_varlength(file, name, [np.concatenate([samples[field][number] for number in row]) for row in rows])
        write_varlength(file, "packed_input_len", [lengths[row] for row in rows])
        write_varlength(file, "packed_masked_lm_len", [words[row] for row in rows])
        file.attrs["most_words"] = max(words[row].sum() for row in rows)
    with drafted(part.path, folder_advice(part.path)) as draft, draft.open("wb") as written:
        written.write(content.getbuffer())
        written.flush()
        os.fsync(written.fileno())  # Otherwise a power loss could leave the renamed file without its content.
