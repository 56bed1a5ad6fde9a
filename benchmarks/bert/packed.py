"""HDF5 whose rows were packed in advance with up to three samples each, in NVIDIA's form or Intel's."""

from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.shapes import MOST_IN_A_ROW, ROW_COUNTS_AS
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError


@dataclass(frozen=True, eq=False)
class PackedShard(Shard):
    """A row has two indices, since it counts as two samples. The even one has its samples, under "packed".

    The shuffle moves runs of an even length, so a micro-batch of an even size always gets half as many rows.
    """

    length: int | None  # Only Intel's form states one.
    fields: tuple[str, ...]

    def open(self) -> Read:
        file = h5py.File(self.path, locking=False)
        columns = {name: file[name] for name in self.fields}

        def read(start: int, stop: int) -> list[Sample]:
            first, end = -(-start // ROW_COUNTS_AS), -(-stop // ROW_COUNTS_AS)
            entries: list[Sample] = [{"packed": None} for _ in range(start, stop)]
            for number, row in enumerate(zip(*(column[first:end] for column in columns.values()), strict=True), first):
                index = number * ROW_COUNTS_AS
                entries[index - start]["packed"] = _unpack(dict(zip(columns, row, strict=True)), self.origin(index))
            return entries

        return read

    def origin(self, index: int) -> str:
        return f"{self.path}, row {index // ROW_COUNTS_AS}"


def _unpack(row: dict[str, Any], origin: str) -> list[Sample]:
    lengths, counts = _nvidias_counts(row, origin) if "packed_input_len" in row else _intels_counts(row, origin)
    if len(lengths) > MOST_IN_A_ROW:
        raise InputError(f"{origin} holds {len(lengths)} samples, and a packed row may hold {MOST_IN_A_ROW}")
    samples, first, slot = [], 0, 0
    for number, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        samples.append(
            {
                "tokens": row["input_ids"][first : first + length],
                "segments": row["segment_ids"][first : first + length],
                "masked": row["masked_lm_positions"][slot : slot + count].astype(np.int64) - first,
                "labels": row["masked_lm_ids"][slot : slot + count],
                "next_sentence": row["next_sentence_labels"][number].item(),
                "origin": f"{origin}, sample {number}",
            }
        )
        first, slot = first + length, slot + count
    return samples


def _nvidias_counts(row: dict[str, Any], origin: str) -> tuple[list[int], list[int]]:
    """Each sample's tokens and masked words."""
    lengths, counts = row["packed_input_len"].tolist(), row["packed_masked_lm_len"].tolist()
    if min(lengths + counts, default=0) < 0:
        raise InputError(f"{origin} is damaged: it states the lengths {lengths} and the masked counts {counts}")
    stated = dict.fromkeys(("input_ids", "segment_ids"), sum(lengths))
    stated |= dict.fromkeys(("packed_masked_lm_len", "next_sentence_labels"), len(lengths))
    stated |= dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), sum(counts))
    for name, size in stated.items():
        if len(row[name]) != size:
            raise InputError(f"{origin} is damaged: it has {len(row[name])} {name}, and its lengths call for {size}")
    return lengths, counts


def _intels_counts(row: dict[str, Any], origin: str) -> tuple[list[int], list[int]]:
    """`input_mask` numbers the samples from 1, and padding is 0 there and in the masked positions."""
    owners = row["input_mask"][: np.count_nonzero(row["input_mask"])]
    masked = row["masked_lm_positions"][: np.count_nonzero(row["masked_lm_positions"])]
    if not np.isin(np.diff(owners, prepend=0), (0, 1)).all() or not owners.all():
        raise InputError(f"{origin} is damaged: its input_mask does not number its samples in order")
    if ((masked <= 0) | (masked >= len(owners))).any():
        raise InputError(f"{origin} is damaged: it masks a position that lies in no sample")
    lengths = np.bincount(owners)[1:].tolist()
    return lengths, np.bincount(owners[masked], minlength=len(lengths) + 1)[1:].tolist()
