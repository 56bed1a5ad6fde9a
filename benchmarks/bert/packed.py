"""Read HDF5 files with pre-packed rows of up to three samples each, in NVIDIA's or Intel's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlperf_train.benchmarks.bert.shapes import MAX_PER_ROW, ROW_COUNTS_AS
from mlperf_train.data.pool import cached_indexes
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading

FIELDS = ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", "next_sentence_labels")
NVIDIA_FIELDS = (*FIELDS, "packed_input_len", "packed_masked_lm_len")
INTEL_FIELDS = (*FIELDS, "input_mask", "next_sentence_weights")

_STRIDE = 32  # Rows between two entries of a file's index.
_COUNTED_AT_ONCE = 1 << 14


class MaskedShard(Shard):
    def contents(self, sample: Sample) -> list[np.ndarray]:
        """Return the unmasked text, since the data often holds one text many times with different masks."""
        text = np.array(sample["tokens"], np.int32)
        text[np.asarray(sample["masked"], np.intp)] = sample["labels"]
        return [text]


@dataclass(frozen=True, eq=False)
class PackedShard(Shard):
    """Packed rows. Each counts as two samples and so has two indices. The even one holds its samples, under "packed".

    The shuffle moves runs of even length, so a micro-batch of even size always gets half that many rows.
    """

    fields: tuple[str, ...]

    def open(self) -> Read:
        columns = _columns(self.path, self.fields)

        def read(start: int, stop: int) -> list[Sample]:
            first, end = -(-start // ROW_COUNTS_AS), -(-stop // ROW_COUNTS_AS)
            entries: list[Sample] = [{"packed": None} for _ in range(start, stop)]
            for number, row in enumerate(_read_rows(self.path, columns, first, end), first):
                entries[number * ROW_COUNTS_AS - start]["packed"] = row
            return entries

        return read

    def contents(self, sample: Sample) -> list[np.ndarray]:
        return []  # Verification compares the single samples, not the rows.

    def origin(self, index: int) -> str:
        return f"{self.path}, row {index // ROW_COUNTS_AS}"


@dataclass(frozen=True, eq=False)
class PackedFile(MaskedShard):
    """A file of packed rows, read as single samples."""

    longest_row: int
    fields: tuple[str, ...]
    rows: int
    max_masked: int  # The largest number of masked words in a row.
    firsts: np.ndarray  # The index of the first sample in every `_STRIDE`-th row.

    @property
    def length(self) -> int | None:
        """Return the length that rows are padded to, or None for NVIDIA's unpadded rows."""
        return self.longest_row if self.fields == INTEL_FIELDS else None

    def open(self) -> Read:
        columns = _columns(self.path, self.fields)

        def read(start: int, stop: int) -> list[Sample]:
            first, last = np.searchsorted(self.firsts, [start, stop - 1], side="right") - 1
            rows = _read_rows(self.path, columns, first * _STRIDE, (last + 1) * _STRIDE)
            return [sample for row in rows for sample in row][start - self.firsts[first] :][: stop - start]

        return read


def packed_files(paths: Sequence[Path]) -> list[PackedFile]:
    """Return a shard for each file. Only the row sizes are read, and they are cached."""
    indexes = cached_indexes(_build_index, paths, "packed-sizes", _STRIDE)
    files = []
    for path in paths:
        nvidia, samples, length, rows, words = indexes[path][:5].tolist()
        fields = NVIDIA_FIELDS if nvidia else INTEL_FIELDS
        files.append(PackedFile(path, samples, length, fields, rows, words, indexes[path][5:]))
    return files


def _build_index(path: Path) -> np.ndarray:
    """Return [is NVIDIA's format, samples, longest row, rows, most masked words in a row, *firsts]."""
    with reading(path), h5py.File(path, locking=False) as file:
        if nvidia := "packed_input_len" in file:
            counts, lengths = _sizes_and_sums(file["packed_input_len"])
            length, words = lengths.max(initial=0), _sizes_and_sums(file["packed_masked_lm_len"])[1].max(initial=0)
        else:
            counts = np.count_nonzero(file["next_sentence_weights"][:], axis=1)
            length, words = file["input_ids"].shape[1], file["masked_lm_positions"].shape[1]
    firsts = np.cumsum(counts) - counts
    return np.array([nvidia, counts.sum(), length, len(counts), words, *firsts[::_STRIDE]], np.int64)


def _sizes_and_sums(column: h5py.Dataset) -> np.ndarray:
    found = np.zeros((2, len(column)), np.int64)
    for start in range(0, len(column), _COUNTED_AT_ONCE):
        rows = [row.tolist() for row in column[start : start + _COUNTED_AT_ONCE]]
        found[:, start : start + len(rows)] = list(map(len, rows)), list(map(sum, rows))
    return found


def _columns(path: Path, fields: tuple[str, ...]) -> dict[str, h5py.Dataset]:
    file = h5py.File(path, locking=False)
    return {name: file[name] for name in fields}


def _read_rows(path: Path, columns: dict[str, h5py.Dataset], first: int, end: int) -> Iterator[list[Sample]]:
    for number, row in enumerate(zip(*(column[first:end] for column in columns.values()), strict=True), first):
        yield _unpack(dict(zip(columns, row, strict=True)), f"{path}, row {number}")


def _unpack(row: dict[str, Any], origin: str) -> list[Sample]:
    lengths, counts = _nvidia_counts(row, origin) if "packed_input_len" in row else _intel_counts(row, origin)
    if len(lengths) > MAX_PER_ROW:
        raise InputError(f"{origin} holds {len(lengths)} samples, but a packed row may hold at most {MAX_PER_ROW}")
    samples, first, slot = [], 0, 0
    for number, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        sample = {
            "tokens": row["input_ids"][first : first + length],
            "segments": row["segment_ids"][first : first + length],
            "masked": row["masked_lm_positions"][slot : slot + count].astype(np.int64) - first,
            "labels": row["masked_lm_ids"][slot : slot + count],
            "next_sentence": row["next_sentence_labels"][number].item(),
        }
        samples.append(sample | {"origin": f"{origin}, sample {number}"})
        first, slot = first + length, slot + count
    return samples


def _nvidia_counts(row: dict[str, Any], origin: str) -> tuple[list[int], list[int]]:
    """Return the number of tokens and of masked words in each sample of the row."""
    lengths, counts = row["packed_input_len"].tolist(), row["packed_masked_lm_len"].tolist()
    if min(lengths + counts, default=0) < 0:
        raise InputError(f"{origin} is damaged: it states the lengths {lengths} and the masked counts {counts}")
    stated = dict.fromkeys(("input_ids", "segment_ids"), sum(lengths))
    stated |= dict.fromkeys(("packed_masked_lm_len", "next_sentence_labels"), len(lengths))
    stated |= dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), sum(counts))
    for name, size in stated.items():
        if len(row[name]) != size:
            raise InputError(f"{origin} is damaged: it has {len(row[name])} {name}, but its lengths call for {size}")
    return lengths, counts


def _intel_counts(row: dict[str, Any], origin: str) -> tuple[list[int], list[int]]:
    """Like `_nvidia_counts`. `input_mask` numbers the samples from 1, and 0 pads it and the masked positions."""
    owners = row["input_mask"][: np.count_nonzero(row["input_mask"])]
    masked = row["masked_lm_positions"][: np.count_nonzero(row["masked_lm_positions"])]
    if not np.isin(np.diff(owners, prepend=0), (0, 1)).all() or not owners.all():
        raise InputError(f"{origin} is damaged: its input_mask does not number its samples in order")
    if ((masked <= 0) | (masked >= len(owners))).any():
        raise InputError(f"{origin} is damaged: it masks a position that lies in no sample")
    lengths = np.bincount(owners)[1:].tolist()
    if len(lengths) != np.count_nonzero(row["next_sentence_weights"]):
        raise InputError(f"{origin} is damaged: its input_mask and its next_sentence_weights count different samples")
    return lengths, np.bincount(owners[masked], minlength=len(lengths) + 1)[1:].tolist()
