"""The HDF5 form of the samples that `prepare` builds: they lie end to end, without padding or segment ids."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.packed import MaskedShard
from mlperf_train.benchmarks.bert.sampling import Samples, offsets
from mlperf_train.data.split import Read, Sample
from mlperf_train.host.checksums import new_md5

# Each sample's first token, first masked word, start of segment B and next-sentence label. A last row holds the ends.
INDEX = "sample_index"
_COLUMNS = ("tokens", "masked", "labels")


@dataclass(frozen=True, eq=False)
class FlatShard(MaskedShard):
    length: int
    checksum: str | None  # An evaluation set states its `checksum_of`, so that a run need not read it.

    def open(self) -> Read:
        file = h5py.File(self.path, locking=False)
        index, columns = file[INDEX], [file[name] for name in _COLUMNS]
        steps = np.arange(2 * self.length) // self.length  # The segment ids of any sample are a slice of this.

        def read(start: int, stop: int) -> list[Sample]:
            rows = index[start : stop + 1]
            (first, slot), (end, end_slot) = rows[0, :2], rows[-1, :2]
            tokens, masked, labels = columns[0][first:end], columns[1][slot:end_slot], columns[2][slot:end_slot]
            rows[:, :2] -= rows[0, :2].copy()
            return [
                {
                    "tokens": tokens[first:end],
                    "segments": steps[self.length - second :][: end - first],
                    "masked": masked[slot:end_slot],
                    "labels": labels[slot:end_slot],
                    "next_sentence": label,
                }
                for (first, slot, second, label), (end, end_slot, _, _) in pairwise(rows.tolist())
            ]

        return read


def flat_shard(path: Path, file: h5py.File) -> FlatShard:
    return FlatShard(path, len(file[INDEX]) - 1, int(file.attrs["length"]), file.attrs.get("checksum"))


def write_flat(path: Path, samples: Samples, length: int, with_checksum: bool) -> None:
    """The file is built in memory, since HDF5 cannot recover from a full disk."""
    starts, content = offsets(samples.lengths), io.BytesIO()
    traits = (np.append(column, 0) for column in (samples.second_segments, samples.next_sentence))
    index = np.stack([starts, offsets(samples.masked_counts), *traits], 1)
    with h5py.File(content, "w") as file:
        file.create_dataset(INDEX, data=index.astype(np.min_scalar_type(starts[-1])), track_times=False)
        for name in _COLUMNS:
            file.create_dataset(name, data=getattr(samples, name), track_times=False)
        file.attrs["length"] = length
        if with_checksum:
            file.attrs["checksum"] = checksum_of(np.split(samples.tokens, starts[1:-1]))
    path.write_bytes(content.getbuffer())


def checksum_of(tokens: Iterable[np.ndarray]) -> str:
    """Return the checksum that NVIDIA publishes for a file, from each sample's unpadded input ids."""
    return _md5([_md5(ids.tolist()) for ids in tokens])


def _md5(values: list) -> str:
    return new_md5(str(values).encode()).hexdigest()
