"""Masked samples as TFRecords, or as NVIDIA's fixed-length, varlength and packed HDF5."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.packed import PackedShard
from mlperf_train.benchmarks.bert.shapes import ROW_COUNTS_AS
from mlperf_train.data.listing import existing_datadir, visible, whole_series
from mlperf_train.data.split import Read, Sample, Shard, Split
from mlperf_train.data.tfrecord import Features, find_records
from mlperf_train.errors import InputError, reading

ADVICE = (
    "MLCommons hosts the prepared Wikipedia set (see retired_benchmarks/bert in https://github.com/mlcommons/training)."
    " DATADIR must hold the training shards part* (TFRecord or HDF5) with eval_10k, or train/ and eval/, or NVIDIA's"
    " hdf5/ or packed_data/ tree. EVALDIR names an evaluation set that lies elsewhere."
)
RUN_LENGTH = 32  # Even, as packed rows need.

_SHARDS = "training-4320/hdf5_4320_shards"
_TRAIN_PLACES = (
    *(f"{_SHARDS}_{form}" for form in ("varlength_shuffled", "varlength", "uncompressed")),
    *("training", "train", "."),
)
_EVALUATION_PLACES = ("eval_varlength", "eval", "eval_10k", ".")
_HDF5_SUFFIXES = (".hdf5", ".hdf", ".h5")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FIELDS = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels")
_NVIDIA_PACKED = ("packed_input_len", "packed_masked_lm_len")
_INTEL_PACKED = "next_sentence_positions"


@dataclass(frozen=True, eq=False)
class Hdf5Shard(Shard):
    length: int | None  # Varlength files do not state one.

    def open(self) -> Read:
        file = h5py.File(self.path, locking=False)
        columns = {name: file[name] for name in (*_FIELDS, "input_mask") if name in file}

        def read(start: int, stop: int) -> list[Sample]:
            rows = zip(*(column[start:stop] for column in columns.values()), strict=True)
            return [_without_padding(dict(zip(columns, row, strict=True))) for row in rows]

        return read


def find_samples(datadir: Path | None, evaldir: Path | None) -> tuple[Split, Split]:
    datadir = existing_datadir(datadir, ADVICE)
    root = datadir / "hdf5" if (datadir / "hdf5").is_dir() else datadir
    places = (*(root / place for place in _TRAIN_PLACES), datadir / "packed_data")
    candidates = ([path for path in _data_files(place) if "eval" not in path.name] for place in places)
    train = next(filter(None, candidates), None)
    if not train:
        raise InputError(f"{datadir} holds no training shards. {ADVICE}")
    candidates = (
        [path for path in _data_files(root / place) if place != "." or "eval" in path.name]
        for place in _EVALUATION_PLACES
    )
    evaluation = _data_files(evaldir) if evaldir else next(filter(None, candidates), None)
    if not evaluation:
        raise InputError(f"{f'EVALDIR={evaldir}' if evaldir else datadir} holds no evaluation set. {ADVICE}")
    if shared := {path.resolve() for path in train} & {path.resolve() for path in evaluation}:
        raise InputError(f"{min(shared)} is in both the training and the evaluation set")
    splits = _split(whole_series(train)), _split(evaluation)
    _check_packing(*splits)
    return splits


def is_packed(split: Split) -> bool:
    return any(isinstance(shard, PackedShard) for shard in split.shards[:1])


def _check_packing(train: Split, evaluation: Split) -> None:
    for shard in evaluation.shards:
        if isinstance(shard, PackedShard):
            raise InputError(f"{shard.path} holds packed rows, and an evaluation set must hold single samples")
    first = train.shards[0].path
    for shard in train.shards:
        if isinstance(shard, PackedShard) != is_packed(train):
            raise InputError(f"only one of {first} and {shard.path} holds packed rows: keep the two kinds apart")
    if is_packed(train):  # NVIDIA's parts do not say how many they are, but each was made from a list beside it.
        for listing in sorted(first.parent.glob("shard_list_*.lst")):
            if not (part := listing.with_name(listing.stem.replace("shard_list", "part"))).exists():
                raise InputError(f"{part} is missing, though {listing.name} lists its rows")


def _data_files(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place] if place.is_file() else []
    return [
        path
        for path in visible(place)
        if path.suffix.lower() in (*_HDF5_SUFFIXES, ".tfrecord", ".tfrecords")
        or (not path.suffix and path.name.startswith(("part", "eval")) and not path.is_dir())
    ]


def _split(paths: list[Path]) -> Split:
    with reading(paths[0]), paths[0].open("rb", buffering=0) as file:
        hdf5 = paths[0].suffix.lower() in _HDF5_SUFFIXES or file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE
    split = Split([_hdf5_shard(path) for path in paths] if hdf5 else find_records(paths, _decode_record, RUN_LENGTH))
    if not len(split):
        raise InputError(f"{paths[0]} holds no samples")
    return split


def _hdf5_shard(path: Path) -> Shard:
    with reading(path), h5py.File(path, locking=False) as file:
        fixed = "input_ids" in file and file["input_ids"].ndim == 2
        nvidia, intel = any(name in file for name in _NVIDIA_PACKED), _INTEL_PACKED in file
        fields = _FIELDS + (_NVIDIA_PACKED if nvidia else ("input_mask",) if fixed or intel else ())
        for name in fields:
            if name not in file:
                raise InputError(f"{path} has no dataset {name}")
            if len(file[name]) != len(file["input_ids"]):
                raise InputError(f"{path} has {len(file[name])} rows of {name}, {len(file['input_ids'])} of input_ids")
        rows, length = len(file["input_ids"]), file["input_ids"].shape[1] if fixed else None
    return PackedShard(path, ROW_COUNTS_AS * rows, length, fields) if nvidia or intel else Hdf5Shard(path, rows, length)


def _decode_record(features: Features) -> Sample:
    names = (*_FIELDS, "input_mask", "masked_lm_weights")
    return _without_padding({name: np.array(features[name][:]) for name in names})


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
