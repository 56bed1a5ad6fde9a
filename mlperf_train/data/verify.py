"""Read a whole data set the way training will, and compute its fingerprint."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mlperf_train.data.loader import Collate
from mlperf_train.data.overlap import Keys, keys_of, reject_shared_files, reject_shared_samples
from mlperf_train.data.pool import map_files
from mlperf_train.data.split import Sample, Shard, Split, files_of, read_chunks
from mlperf_train.errors import InputError, reading
from mlperf_train.host.cache import read_record, record_entries, write_record
from mlperf_train.host.checksums import checksum_entries, new_md5

_CHECKS_VERSION = 3  # Increase this when adding a check, so that data which has passed is verified again.


@dataclass(frozen=True)
class Fingerprint:
    digest: str
    verified: bool  # A verified digest covers the files' contents. Otherwise it covers only their names and sizes.
    listing: str = ""  # The digest of the files' names and sizes, verified or not.


def known_fingerprint(train: Split, evaluation: Split, limits: str, published: bool = False) -> Fingerprint:
    """Return the fingerprint from an earlier `verify` of these files, or an unverified one. No sample is read."""
    listing = _listing(train, evaluation)
    if digest := read_record(_entries(train, evaluation, limits)):
        return Fingerprint(digest, True, listing)
    reject_shared_files(train, evaluation, published)
    return Fingerprint(listing, False, listing)


def verify(
    train: Split,
    evaluation: Split,
    collate: Collate,
    limits: str,
    published: bool = False,
    need_md5: Collection[Path] = (),
) -> Fingerprint:
    """Read and collate every sample, check that the splits are disjoint, and cache the fingerprint.

    `limits` describes what `collate` checks samples against, and is part of the cache key. `published` data, which is
    official or built in and must stay as it is, may repeat a few samples across its splits. The MD5s of the files
    in `need_md5` are stored on the way, which saves reading them again.
    """
    entries = _entries(train, evaluation, limits)
    evaluation_digests, held_out = _read_split(evaluation, collate, need_md5, None)
    wanted = np.concatenate([keys["digest"] for _, keys in held_out])
    train_digests, trained = _read_split(train, collate, need_md5, wanted)
    digests = train_digests + evaluation_digests
    _reject_identical(train.shards + evaluation.shards, digests)
    reject_shared_samples(trained, held_out, published)
    fingerprint = Fingerprint(_digest(digests), True, _listing(train, evaluation))
    write_record(entries, fingerprint.digest)
    return fingerprint


def _read_split(
    split: Split, collate: Collate, need_md5: Collection[Path], wanted: np.ndarray | None
) -> tuple[list[str], list[Keys]]:
    size = sum(file.stat().st_size for file in files_of(split.shards))
    results = map_files(partial(_read_whole, collate, need_md5, wanted), split.shards, size, "verifying")
    digests, keys = zip(*results, strict=True)
    return list(digests), list(zip(split.shards, keys, strict=True))


def _read_whole(
    collate: Collate, need_md5: Collection[Path], wanted: np.ndarray | None, shard: Shard
) -> tuple[str, np.ndarray]:
    """Return the digest of the shard's files and its samples' keys, restricted to `wanted` digests if given."""
    keys, digest = keys_of(shard, _checked_samples(shard, collate)), hashlib.sha256()
    for path in shard.files():
        entries, md5 = (checksum_entries(path), new_md5()) if path in need_md5 else ([], None)
        with reading(path), path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
                if md5:
                    md5.update(block)
        if md5:
            write_record(entries, md5.hexdigest())
    return digest.hexdigest(), keys if wanted is None else keys[np.isin(keys["digest"], wanted)]


def _checked_samples(shard: Shard, collate: Collate) -> Iterator[Sample]:
    for samples in read_chunks([shard]):
        collate(samples, None)
        yield from samples


def _reject_identical(shards: list[Shard], digests: list[str]) -> None:
    first_with: dict[str, Shard] = {}
    for shard, digest in zip(shards, digests, strict=True):
        if not shard.count or (first := first_with.setdefault(digest, shard)) is shard:
            continue
        # Shards with different rows of one file have the same digest, and are not duplicates.
        if first.path != shard.path or first.origin(0) == shard.origin(0):
            raise InputError(f"{first.path} and {shard.path} are identical, so their samples would be used twice")


def _entries(train: Split, evaluation: Split, limits: str) -> list[Path]:
    """Return the places for the fingerprint. The counts distinguish two ways of splitting the same files."""
    files = files_of(train.shards + evaluation.shards)
    return record_entries("verified", files, f"{_CHECKS_VERSION} {len(train)} {len(evaluation)} {limits}")


def _listing(train: Split, evaluation: Split) -> str:
    return _digest(f"{file.name} {file.stat().st_size}" for file in files_of(train.shards + evaluation.shards))


def _digest(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for number, line in enumerate(lines):
        digest.update(os.fsencode(f"\n{line}" if number else line))
    return digest.hexdigest()[:16]
