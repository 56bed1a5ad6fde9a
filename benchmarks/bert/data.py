"""Read masked samples from TFRecords, from our own HDF5, or from NVIDIA's fixed-length, varlength and packed HDF5."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.flat import INDEX, flat_shard
from mlperf_train.benchmarks.bert.layout import find_files, is_hdf5
from mlperf_train.benchmarks.bert.packed import FIELDS, INTEL_FIELDS, NVIDIA_FIELDS, MaskedShard, packed_files
from mlperf_train.data.formats.tfrecord import Features, TFRecordShard, find_records
from mlperf_train.data.listing import listed
from mlperf_train.data.split import Read, Sample, Shard, Split, read_through
from mlperf_train.errors import InputError, note, reading, refuse_lfs_pointer

RUN_LENGTH = 32  # Packed rows need this to be even.

_PADDING_MARKS = ("input_mask", "masked_lm_weights")
_SIGNS_OF_PACKING = ("packed_input_len", "packed_masked_lm_len", "next_sentence_positions")
_MASKS_AT_ONCE = 1024


class RecordShard(MaskedShard, TFRecordShard):
    def decode(self, features: Features) -> Sample:
        return _without_padding({name: np.array(features[name][:]) for name in (*FIELDS, *_PADDING_MARKS)})


@dataclass(frozen=True, eq=False)
class Hdf5Shard(MaskedShard):
    length: int | None  # Varlength files do not state one.

    def open(self) -> Read:
        file = h5py.File(self.path, locking=False)
        columns = {name: file[name] for name in (*FIELDS, *_PADDING_MARKS) if name in file}

        def read(start: int, stop: int) -> list[Sample]:
            rows = zip(*(column[start:stop] for column in columns.values()), strict=True)
            return [_without_padding(dict(zip(columns, row, strict=True))) for row in rows]

        return read


def find_samples(datadir: Path | None, evaldir: Path | None) -> tuple[Split, Split]:
    """Return the training and evaluation splits as single samples, even if the files hold packed rows."""
    files = find_files(datadir, evaldir)
    for path in filter(holds_packed_rows, files.evaluation):
        raise InputError(f"{path} holds packed rows, but an evaluation set must hold single samples")
    splits = _split(files.train), _split(files.evaluation)
    if files.unused:
        note(f"{len(files.unused):,} file(s) or folder(s) are not used as samples: {listed(files.unused)}")
    return splits


def holds_packed_rows(path: Path) -> bool:
    if not is_hdf5(path):
        return False
    with reading(path), h5py.File(path, locking=False) as file:
        return any(name in file for name in _SIGNS_OF_PACKING)


def require_masked_words(evaluation: Split) -> None:
    """Raise an error if no evaluation sample has a masked word. Reading stops at the first one found."""
    if not any(map(_has_masked_words, evaluation.shards)):
        files = listed([shard.path for shard in evaluation.shards])
        raise InputError(
            f"no evaluation sample has a masked word, so there is no accuracy to measure: {files}. "
            "Mask the evaluation set as the training set is, or name another in EVALDIR."
        )


def _has_masked_words(shard: Shard) -> bool:
    if not isinstance(shard, Hdf5Shard):
        return any(len(sample["masked"]) for sample in read_through([shard]))
    with reading(shard.path), h5py.File(shard.path, locking=False) as file:
        column = file["masked_lm_weights" if "masked_lm_weights" in file else "masked_lm_positions"]
        chunks = (column[start : start + _MASKS_AT_ONCE] for start in range(0, shard.count, _MASKS_AT_ONCE))
        return any(row.any() for rows in chunks for row in rows)


def _split(paths: list[Path]) -> Split:
    for path in paths:
        refuse_lfs_pointer(path)
    hdf5 = [path for path in paths if is_hdf5(path)]
    shards: Sequence[Shard] = find_records(sorted({*paths} - {*hdf5}), RecordShard, RUN_LENGTH)
    if hdf5 and shards:
        raise InputError(f"{hdf5[0]} is HDF5 and {shards[0].path} is TFRecord, possibly duplicates: keep one form")
    if not len(split := Split(shards or _hdf5_shards(hdf5))):
        raise InputError(f"{paths[0]} holds no samples")
    return split


def _hdf5_shards(paths: list[Path]) -> Sequence[Shard]:
    shards = list(map(_single_samples, paths))
    if all(shards):
        return list(filter(None, shards))
    if single := next(filter(None, shards), None):
        packed = paths[shards.index(None)]
        raise InputError(f"only one of {packed} and {single.path} holds packed rows: keep the two kinds apart")
    # The names of NVIDIA's files do not state their total, but each file was made from a list beside it.
    for listing in sorted(paths[0].parent.glob("shard_list_*.lst")):
        if not (part := listing.with_name(listing.stem.replace("shard_list", "part"))).exists():
            raise InputError(f"{part} is missing, though {listing.name} lists its rows")
    return packed_files(paths)


def _single_samples(path: Path) -> Shard | None:
    """Check the file's datasets, and return its shard, or None if it holds packed rows."""
    with reading(path), h5py.File(path, locking=False) as file:
        if INDEX in file:
            return flat_shard(path, file)
        fixed = "input_ids" in file and file["input_ids"].ndim == 2
        packed = any(name in file for name in _SIGNS_OF_PACKING)
        intel = packed and "packed_input_len" not in file and "packed_masked_lm_len" not in file
        for name in INTEL_FIELDS if intel else NVIDIA_FIELDS if packed else FIELDS + ("input_mask",) * fixed:
            if name not in file:
                raise InputError(f"{path} has no dataset {name}")
            if len(file[name]) != len(file["input_ids"]):
                raise InputError(f"{path} has {len(file[name])} rows of {name}, {len(file['input_ids'])} of input_ids")
        length = file["input_ids"].shape[1] if fixed else None
        return None if packed else Hdf5Shard(path, len(file["input_ids"]), length)


def _without_padding(row: dict[str, Any]) -> Sample:
    length = np.count_nonzero(row["input_mask"]) if "input_mask" in row else len(row["input_ids"])
    used = row.get("masked_lm_weights", row["masked_lm_positions"]) != 0  # Position 0 is [CLS], which is never masked.
    return {
        "tokens": row["input_ids"][:length],
        "segments": row["segment_ids"][:length],
        "masked": row["masked_lm_positions"][used],
        "labels": row["masked_lm_ids"][used],
        "next_sentence": row["next_sentence_labels"].item(),
    }
