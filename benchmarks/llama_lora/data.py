"""Rows of equal length in the reference's parquet files, decoded one row group at a time."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlperf_train.data.listing import existing_datadir, visible, whole_series
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading

ADVICE = (
    "The prepared GovReport set is the Hugging Face dataset regisss/scrolls_gov_report_preprocessed_mlperf_2; "
    "MLCommons members also get it as scrolls_gov_report_8k. DATADIR must hold train-*.parquet and "
    "validation-*.parquet, with the list columns input_ids and labels."
)

_COLUMNS = ("input_ids", "labels")
_DECODED_GROUPS = 8


@dataclass(frozen=True, eq=False)
class ParquetShard(Shard):
    length: int
    largest_token: int  # By the footer's statistics, and 0 without them.

    def open(self) -> Read:
        file = pq.ParquetFile(self.path)
        starts = [0, *accumulate(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))]

        @lru_cache(_DECODED_GROUPS)
        def decoded(group: int) -> list[np.ndarray]:
            table = file.read_row_group(group, list(_COLUMNS), use_threads=False)
            return [self._as_matrix(table[name].combine_chunks(), name, starts[group]) for name in _COLUMNS]

        def row(index: int) -> Sample:
            group = bisect_right(starts, index) - 1
            tokens, labels = (matrix[index - starts[group]] for matrix in decoded(group))
            return {"tokens": tokens, "labels": labels}

        return lambda start, stop: [row(index) for index in range(start, stop)]

    def _as_matrix(self, rows: pa.Array, name: str, first: int) -> np.ndarray:
        lengths = pc.list_value_length(rows).fill_null(0).to_numpy()
        if (odd := np.flatnonzero(lengths != self.length)).size:
            raise InputError(f"{self.origin(first + odd[0])} has {lengths[odd[0]]} {name}, and must have {self.length}")
        return rows.flatten().cast(pa.int32()).to_numpy().reshape(len(rows), self.length)


def find_rows(datadir: Path | None) -> tuple[list[ParquetShard], list[ParquetShard], int]:
    """The training set, the evaluation set, and the length of their rows."""
    datadir = existing_datadir(datadir, ADVICE)
    folder = datadir / "data" if (datadir / "data").is_dir() else datadir
    train, evaluation = (_shards(folder, prefix) for prefix in ("train", "validation"))
    for shard in train + evaluation:
        if shard.length != train[0].length:
            raise InputError(
                f"{shard.path} has rows of {shard.length} tokens, and {train[0].path} of {train[0].length}"
            )
    return train, evaluation, train[0].length


def _shards(folder: Path, prefix: str) -> list[ParquetShard]:
    paths = [
        path for path in visible(folder) if path.name.lower().startswith(prefix) and path.suffix.lower() == ".parquet"
    ]
    if not paths:
        pickled = " NVIDIA's .npy files are pickles, which are never loaded." if any(folder.glob("*.npy")) else ""
        raise InputError(f"{folder} holds no {prefix}-*.parquet.{pickled} {ADVICE}")
    return [_shard(path) for path in whole_series(paths)]


def _shard(path: Path) -> ParquetShard:
    with reading(path):
        footer = pq.read_metadata(path)
    if not footer.num_rows:
        raise InputError(f"{path} holds no rows")
    groups = [footer.row_group(group) for group in range(footer.num_row_groups)]
    chunks = [group.column(column) for group in groups for column in range(group.num_columns)]
    sizes, largest = set(), 0
    for name in _COLUMNS:
        own = [chunk for chunk in chunks if chunk.path_in_schema.startswith(f"{name}.")]
        if not own or not own[0].physical_type.startswith("INT"):
            raise InputError(f"{path} has no column {name} of integer lists")
        sizes.add(sum(chunk.num_values for chunk in own))
        maxima = [chunk.statistics.max or 0 if chunk.statistics else 0 for chunk in own]
        if max(maxima) < 0:
            raise InputError(f"{path} has only negative {name}, so there is no loss to compute")
        largest = max(largest, *maxima)
    length, rest = divmod(max(sizes), footer.num_rows)
    if len(sizes) > 1 or rest or length < 2:
        raise InputError(f"{path} must have input_ids and labels of one length, at least 2, in every row")
    return ParquetShard(path, footer.num_rows, length, largest)
