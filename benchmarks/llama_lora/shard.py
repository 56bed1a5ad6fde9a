"""Rows of equal length in a parquet file, decoded one row group at a time."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mlperf_train.benchmarks.llama_lora.labels import ATTENTION_MASK, MASKS, masked
from mlperf_train.benchmarks.llm.model import has_labels
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError

_COLUMNS = ("input_ids", "labels")
_DECODED_GROUPS = 8


@dataclass(frozen=True, eq=False)
class ParquetShard(Shard):
    rows: np.ndarray | range  # The file's rows that belong to this split.
    columns: list[str]
    length: int
    # These come from the footer's statistics, and are 0 and False without them.
    largest_token: int
    fully_labelled: bool

    def open(self) -> Read:
        file = pq.ParquetFile(self.path)
        starts = [0, *accumulate(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))]

        @lru_cache(_DECODED_GROUPS)
        def decoded(group: int) -> tuple[np.ndarray, np.ndarray]:
            table, first = file.read_row_group(group, self.columns, use_threads=False), starts[group]
            columns = {name: self._as_matrix(table[name].combine_chunks(), name, first) for name in self.columns}
            return masked(columns, lambda row: self._row_origin(first + row))

        def sample(row: int) -> Sample:
            group = bisect_right(starts, row) - 1
            tokens, labels = (matrix[row - starts[group]] for matrix in decoded(group))
            return {"tokens": tokens, "labels": labels}

        if not self.fully_labelled and not any(has_labels(sample(row)["labels"]) for row in self.rows):
            raise InputError(f"{self.path} has no label after a row's first token, so there is no loss to compute")
        return lambda start, stop: [sample(row) for row in self.rows[start:stop]]

    def own_files(self) -> list[Path]:
        return [self.path] if isinstance(self.rows, range) else []

    def contents(self, sample: Sample) -> list[np.ndarray]:
        return [sample["tokens"]] if has_labels(sample["labels"]) else []

    def origin(self, index: int) -> str:
        return self._row_origin(self.rows[index])

    def _row_origin(self, row: int) -> str:
        return f"{self.path}, sample {row}"

    def _as_matrix(self, rows: pa.Array, name: str, first: int) -> np.ndarray:
        """This avoids `to_numpy`, whose first call imports pandas, and would do so on the clock."""
        lengths = np.array([length or 0 for length in pc.list_value_length(rows).to_pylist()])
        if (odd := np.flatnonzero(lengths != self.length)).size:
            raise InputError(f"{self._row_origin(first + odd[0])} has {lengths[odd[0]]} {name}, not {self.length}")
        if (values := rows.flatten()).null_count:
            place = values.to_pylist().index(None)
            raise InputError(f"{self._row_origin(first + place // self.length)} has a null among its {name}")
        return np.from_dlpack(values.cast(pa.int32())).reshape(len(rows), self.length)


def parquet_shard(path: Path, footer: pq.FileMetaData) -> ParquetShard:
    """Return a shard with all rows of a non-empty file. Only the footer is read."""
    groups = [group for group in map(footer.row_group, range(footer.num_row_groups)) if group.num_rows]
    chunks = [group.column(column) for group in groups for column in range(group.num_columns)]
    sizes, least, most = {}, {}, {}
    for name in _COLUMNS + MASKS:
        own = [chunk for chunk in chunks if chunk.path_in_schema.startswith(f"{name}.")]
        if name in _COLUMNS and not (own and own[0].physical_type.startswith("INT")):
            raise InputError(f"{path} has no column {name} of integer lists")
        if own:
            sizes[name] = sum(chunk.num_values for chunk in own)
            lows, highs = zip(*map(_bounds, own), strict=True)
            least[name], most[name] = min(lows), max(highs)
    if most["labels"] < 0:
        raise InputError(f"{path} has only negative labels, so there is no loss to compute")
    length, rest = divmod(sizes["input_ids"], footer.num_rows)
    if len(set(sizes.values())) > 1 or rest or length < 2:
        raise InputError(
            f"{path} must have {' and '.join(sizes)} of one length, at least 2, in every row. "
            "Pack the rows, or pad them with labels of -100."
        )
    largest = 0 if least.get(ATTENTION_MASK) == 0 else max(most[name] for name in _COLUMNS)  # Padding may be any token.
    fully_labelled = least["labels"] >= 0 and all(least.get(name, 1) > 0 for name in MASKS)
    return ParquetShard(path, footer.num_rows, range(footer.num_rows), list(sizes), length, largest, fully_labelled)


def _bounds(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    known = chunk.statistics and chunk.statistics.has_min_max
    return (chunk.statistics.min, chunk.statistics.max) if known else (-1, 0)
