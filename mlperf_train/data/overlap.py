"""Detect evaluation files and samples that are also in the training set."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.data.listing import listed
from mlperf_train.data.split import Sample, Shard, Split
from mlperf_train.errors import InputError

_TOLERATED_FRACTION = 0.05  # Under 2% of ImageNet's evaluation set is also in its training set.
_SHORT_TEXT = 16  # Texts with fewer tokens may be equal by chance.

_KEY = np.dtype([("digest", "u8"), ("index", "i8"), ("short", "?")])  # Identifies one image or text of a sample.
Keys = tuple[Shard, np.ndarray]


def keys_of(shard: Shard, samples: Iterable[Sample]) -> np.ndarray:
    """Return a key for each image or text in `samples`, which are all of the shard's."""
    keys = (_key(content, index) for index, sample in enumerate(samples) for content in shard.contents(sample))
    return np.fromiter(keys, _KEY)


def _key(content: bytes | np.ndarray, index: int) -> tuple[int, int, bool]:
    encoded = content if isinstance(content, bytes) else np.asarray(content, np.int32).tobytes()
    short = not isinstance(content, bytes) and len(content) < _SHORT_TEXT
    return int.from_bytes(hashlib.sha256(encoded).digest()[:8], "big"), index, short


def has_official_counts(train: Split, evaluation: Split, traits: Mapping[str, Any]) -> bool:
    """Return whether both splits have the official sizes, regardless of the model and the settings."""
    wanted = traits.get("training samples"), traits.get("evaluation samples")
    counts = zip((len(train), len(evaluation)), wanted, strict=True)
    return all(found in count if isinstance(count, range) else found == count for found, count in counts)


def reject_shared_files(train: Split, evaluation: Split, published: bool) -> None:
    """Raise an error if both splits use the same file, even through a link. `published` data may share a few."""
    held_out = {_identity(path): path for shard in evaluation.shards for path in shard.own_files()}
    trained = ((_identity(path), path) for shard in train.shards for path in shard.own_files())
    shared = {held_out[identity]: path for identity, path in trained if identity in held_out}
    if len(shared) > (int(_TOLERATED_FRACTION * len(held_out)) if published else 0):
        pairs = [f"{path}{f' is {other}' * (other != path)}" for path, other in shared.items()]
        raise InputError(
            f"{len(shared):,} file(s) are in both the training and the evaluation set: {listed(pairs)}. "
            "Take them out of one of the two."
        )


def reject_shared_samples(trained: Sequence[Keys], held_out: Sequence[Keys], published: bool) -> None:
    """Raise an error if evaluation repeats training samples. A few pass in `published` data, or as short texts."""
    originals = {digest: shard.origin(index) for shard, keys in trained for digest, index, _ in keys.tolist()}
    shared = [
        (shard, digest, index, short)
        for shard, keys in held_out
        for digest, index, short in keys.tolist()
        if digest in originals
    ]
    count = sum(len(keys) for _, keys in held_out)
    few = len(shared) <= math.ceil(_TOLERATED_FRACTION * count) < count
    if not shared or (few and (published or all(short for *_, short in shared))):
        return
    pairs = [f"{shard.origin(index)} repeats {originals[digest]}" for shard, digest, index, _ in shared]
    raise InputError(
        f"{len(shared):,} of the {count:,} evaluation samples are identical to training samples: {listed(pairs)}. "
        "Take them out of one of the two sets."
    )


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns  # Some mounts reuse inode numbers.
