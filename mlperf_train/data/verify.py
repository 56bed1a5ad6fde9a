"""Read a whole data set the way training will, and take its fingerprint."""

import hashlib
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.cache import entry_for, remember
from mlperf_train.data.loader import Collate
from mlperf_train.data.pool import map_files
from mlperf_train.data.split import Reader, Shard, Split
from mlperf_train.errors import InputError, reading

_SAMPLES_AT_ONCE = 256


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    verified: bool  # If so it covers the files' contents; if not, only their names and sizes.


def known_fingerprint(train: Split, evaluation: Split, limits: str) -> Fingerprint:
    """From an earlier `verify` of the same files, if there was one. Reads no sample."""
    files = _files(train, evaluation)
    entry = entry_for("verified", files, limits)
    if entry.is_file():
        return Fingerprint(entry.read_text(), verified=True)
    return Fingerprint(_digest([f"{file.name} {file.stat().st_size}" for file in files]), verified=False)


def verify(train: Split, evaluation: Split, collate: Collate, limits: str) -> Fingerprint:
    """`limits` describes what `collate` holds samples against: a result stands only while that is the same."""
    files, shards = _files(train, evaluation), train.shards + evaluation.shards
    entry = entry_for("verified", files, limits)
    size = sum(file.stat().st_size for file in files)
    digests = map_files(partial(_read_whole, collate), shards, size, "verifying")
    first_with: dict[str, Shard] = {}
    for shard, digest in zip(shards, digests, strict=True):
        if not shard.count or (twin := first_with.setdefault(digest, shard)) is shard:
            continue
        if twin.path != shard.path or twin.origin(0) == shard.origin(0):  # Or they are different rows of one file.
            raise InputError(f"{twin.path} and {shard.path} are identical, so their samples would be used twice")
    fingerprint = Fingerprint(_digest(digests), verified=True)
    remember(entry, fingerprint.digest.encode())
    return fingerprint


def _read_whole(collate: Collate, shard: Shard) -> str:
    reader = Reader(Split([shard]))
    for start in range(0, shard.count, _SAMPLES_AT_ONCE):
        collate(reader.read(np.arange(start, min(start + _SAMPLES_AT_ONCE, shard.count))), None)
    digest = hashlib.sha256()
    for path in shard.files():
        with reading(path), path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def _files(*splits: Split) -> list[Path]:
    return [file for split in splits for shard in split.shards for file in shard.files()]


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()[:16]
