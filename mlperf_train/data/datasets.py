"""Read an ordinary torch `Dataset` as a split, with repeatable randomness."""

import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Read, Sample, Shard, Split
from mlperf_train.errors import InputError, first_line

SPLITS = ("training", "evaluation")


@dataclass(frozen=True, eq=False)
class DatasetShard(Shard):
    """A read gives only a block of indices, since a sample needs its seed. `path` is the file that defines the set."""

    split: str

    def open(self) -> Read:
        return lambda start, stop: self.gather(np.arange(start, stop))

    def gather(self, indices: np.ndarray) -> list[Sample]:
        return [{"split": self.split, "indices": indices.tolist()}]

    def as_split(self) -> Split:
        split = Split([self])
        split.gather = self.gather
        return split

    def own_files(self) -> list[Path]:
        return []

    def contents(self, sample: Sample) -> list[Any]:
        return []

    def origin(self, index: int) -> str:
        return f"sample {index} of the {self.split} set"


def checked_pair(pair: Any) -> dict[str, Any]:
    """Return the data sets by their split."""
    if not (isinstance(pair, tuple | list) and len(pair) == len(SPLITS)):
        raise InputError("`datasets` must return the training set and the evaluation set")
    for name, dataset in zip(SPLITS, pair, strict=True):
        if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"the {name} set is a {type(dataset).__name__}. It must have `__len__` and `__getitem__`, since the "
                "engine chooses the order of the samples."
            )
        if not len(dataset):
            raise InputError(f"the {name} set is empty")
    train, held_out = pair
    if _source(train) is _source(held_out) and (shared := np.isin(_positions(held_out), _positions(train)).sum()):
        raise InputError(f"{shared:,} evaluation sample(s) are training samples too. Take them out of one of the sets.")
    return dict(zip(SPLITS, pair, strict=True))


def _source(dataset: Any) -> Any:
    return _source(dataset.dataset) if type(dataset) is Subset else dataset


def _positions(dataset: Any) -> np.ndarray:
    """Return the samples' indices in `_source(dataset)`."""
    if type(dataset) is Subset:
        return _positions(dataset.dataset)[np.asarray(dataset.indices)]
    return np.arange(len(dataset))


def fetch(dataset: Any, indices: Sequence[int], seeds: Sequence[int]) -> list[Any]:
    """Read each sample with its own seed, and leave the generators seeded for whatever stacks the samples."""
    may_draw = type(_source(dataset)) not in (TensorDataset, list)  # Seeding costs more than reading from these.
    samples: list[Any] = []
    for index, seed in zip(indices, seeds, strict=True):
        if may_draw or not samples:
            seed_all(seed)
        samples.append(dataset[index])
    return samples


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


def stack_samples(samples: list[Any]) -> Any:
    """Stack as a `DataLoader` does, except that a field may be a list of numbers, which that would transpose."""

    def whole(value: Any) -> Any:
        return np.asarray(value) if isinstance(value, list) else value

    first = samples[0]
    try:
        if isinstance(first, Mapping) and list in map(type, first.values()):
            samples = [{name: whole(value) for name, value in sample.items()} for sample in samples]
        elif type(first) in (tuple, list) and list in map(type, first):
            samples = [tuple(map(whole, sample)) for sample in samples]
        return default_collate(samples)
    except (RuntimeError, TypeError, ValueError) as error:
        advice = "Convert or pad them in the data set, or in the benchmark's `stack`."
        raise InputError(f"its samples cannot be stacked: {first_line(error).rstrip('.')}. {advice}") from error


def named_fields(stacked: Any) -> Batch:
    """Name the tensors of a stacked batch. A mapping keeps its keys. NumPy's and Python's float64 becomes float32."""
    if isinstance(stacked, Mapping):
        fields = dict(stacked)
    elif hasattr(stacked, "_asdict"):
        fields = stacked._asdict()
    else:
        parts = stacked if isinstance(stacked, Sequence) else [stacked]
        names = ["inputs", "targets", *(f"field_{number}" for number in range(2, len(parts)))]
        fields = dict(zip(names, parts, strict=False))
    for name, value in fields.items():
        if not isinstance(value, Tensor | np.ndarray):
            raise InputError(
                f"the field {name!r} of a batch is a {type(value).__name__}, and must be a tensor. Leave it out of the "
                "samples, or convert it in the benchmark's `stack`."
            )
        tensor = torch.as_tensor(value).detach()
        fields[name] = tensor.float() if tensor.dtype == torch.float64 else tensor
    return fields
