"""Read an ordinary torch `Dataset` as a split, with repeatable randomness."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError

_ENGINES_FIELDS = ("real", "counted")


@dataclass(frozen=True, eq=False)
class DatasetShard(Shard):
    """A sample is only its index, since reading it needs its seed. `path` is the file that defines the data set."""

    split: str

    def open(self) -> Read:
        return lambda start, stop: [{"split": self.split, "index": index} for index in range(start, stop)]

    def own_files(self) -> list[Path]:
        return []

    def contents(self, sample: Sample) -> list[Any]:
        return []

    def origin(self, index: int) -> str:
        return f"sample {index} of the {self.split} set"


@contextmanager
def own_randomness() -> Iterator[None]:
    """Restore the global generators afterwards. Without loader workers, dropout draws from the same ones."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def named_fields(stacked: Any) -> Batch:
    """Name the tensors of a stacked batch. A mapping keeps its keys."""
    if isinstance(stacked, Mapping):
        fields = dict(stacked)
    elif hasattr(stacked, "_asdict"):
        fields = stacked._asdict()
    else:
        parts = stacked if isinstance(stacked, Sequence) else [stacked]
        names = ["inputs", "targets", *(f"field_{number}" for number in range(2, len(parts)))]
        fields = dict(zip(names, parts, strict=False))
    for name, value in fields.items():
        if not (isinstance(value, Tensor) and value.ndim):
            raise InputError(
                f"the field {name!r} of a batch is a {type(value).__name__}, and must be a tensor with at least one "
                "dimension. Leave it out of the samples, or convert it in the benchmark's `stack`."
            )
        if name in _ENGINES_FIELDS:
            raise InputError(f"a sample's field cannot be called {name!r}, since the engine uses that name")
    return fields
