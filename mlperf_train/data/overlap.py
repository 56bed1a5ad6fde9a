"""Keep evaluation samples out of training, in any benchmark."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlperf_train.data.listing import listed
from mlperf_train.data.split import Sample, Shard, Split
from mlperf_train.errors import InputError

_TOLERATED_SHARE = 0.05  # Of the evaluation set. Under 2% of ImageNet's is also in its training set.
_SHORT_TEXT = 16  # Tokens. Two texts that are shorter may be equal by chance.

KEY = np.dtype([("digest", "u8"), ("index", "i8"), ("short", "?")])  # Of one image or text of a shard's sample.


class Keys(NamedTuple):
    shard: Shard
    keys: np.ndarray


def keys_of(shard: Shard, samples: Sequence[Sample], start: int) -> np.ndarray:
    """`samples` are the shard's from `start` on."""

    def each() -> Iterator[tuple[int, int, bool]]:
        for index, sample in enumerate(samples, start):
            for content in shard.contents(sample):
                encoded = content if isinstance(content, bytes) else np.asarray(content, np.int32).tobytes()
                short = not isinstance(content, bytes) and len(content) < _SHORT_TEXT
                yield int.from_bytes(hashlib.sha256(encoded).digest()[:8], "big"), index, short

    return np.array(list(each()), KEY)


def has_official_counts(train: Split, evaluation: Split, traits: Mapping[str, Any]) -> bool:
    """Whatever the model and the settings are."""
    wanted = traits["training samples"], traits["evaluation samples"]
    counts = zip((len(train), len(evaluation)), wanted, strict=True)
    return all(found in count if isinstance(count, range) else found == count for found, count in counts)


def refuse_shared_files(train: Split, evaluation: Split, published: bool) -> None:
    """By any path or link. Reads no sample."""
    held_out = {_identity(path): path for shard in evaluation.shards for path in shard.own_files()}
    trained = ((_identity(path), path) for shard in train.shards for path in shard.own_files())
    shared = {held_out[identity]: path for identity, path in trained if identity in held_out}
    if len(shared) > published * int(_TOLERATED_SHARE * len(held_out)):
        pairs = [f"{path}{f' is {twin}' * (twin != path)}" for path, twin in shared.items()]
        raise InputError(
            f"{len(shared):,} file(s) are in both the training and the evaluation set: {listed(pairs)}. "
            "Take them out of one of the two."
        )


def refuse_shared_samples(trained: Sequence[Keys], held_out: Sequence[Keys], published: bool) -> None:
    """A few repeats are let through in `published` data, which must stay as it is, and of short texts."""
    twins = {digest: shard.origin(index) for shard, keys in trained for digest, index, _ in keys.tolist()}
    shared = [
        (shard, digest, index, short)
        for shard, keys in held_out
        for digest, index, short in keys.tolist()
        if digest in twins
    ]
    count = sum(len(keys) for _, keys in held_out)
    few = len(shared) <= math.ceil(_TOLERATED_SHARE * count) < count
    if not shared or (few and (published or all(short for *_, short in shared))):
        return
    pairs = [f"{shard.origin(index)} repeats {twins[digest]}" for shard, digest, index, _ in shared]
    raise InputError(
        f"{len(shared):,} of the {count:,} evaluation samples are identical to training samples: {listed(pairs)}. "
        "Take them out of one of the two sets."
    )


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns  # Some mounts reuse inode numbers.
