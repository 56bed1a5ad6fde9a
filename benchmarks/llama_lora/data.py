"""Assign the rows of parquet files to training and evaluation."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.llama_lora.shard import ParquetShard, parquet_shard
from mlperf_train.benchmarks.llm.raw_text import PARQUET_SUFFIXES
from mlperf_train.benchmarks.llm.token_files import divide, marks_of, only_split, report_unused
from mlperf_train.data.listing import complete_series, existing_datadir, files_under
from mlperf_train.data.split_column import splits_by_column
from mlperf_train.data.split_names import SplitName, splits_in
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

ADVICE = (
    "The prepared GovReport set is the Hugging Face dataset regisss/scrolls_gov_report_preprocessed_mlperf_2; "
    "MLCommons members also get it as scrolls_gov_report_8k. DATADIR must hold train-*.parquet and "
    "validation-*.parquet, with the list columns input_ids and labels. Or it holds raw GovReport, text files or "
    "JSON lines, which `prepare` tokenizes."
)

_OTHER_FORMATS = {".arrow", ".csv", ".feather", ".json", ".jsonl", ".npy", ".npz", ".pkl", ".pt", ".tsv", ".txt"}


@dataclass(frozen=True, eq=False)
class _Piece:
    path: Path
    rows: np.ndarray | None = None  # None means all rows of the file.

    def __str__(self) -> str:
        return f"{self.path}" if self.rows is None else f"{len(self.rows):,} row(s) of {self.path}"


def find_rows(datadir: Path | None) -> tuple[list[ParquetShard], list[ParquetShard], int]:
    """Return the training shards, the evaluation shards and the length of their rows."""
    datadir = existing_datadir(datadir, ADVICE)
    marks = marks_of(_parquet_files(datadir))
    pieces = divide([piece for path, splits in marks.items() for piece in _pieces(path, splits)])
    for found, name in zip(pieces, ("train", "validation"), strict=True):
        if not found:
            raise InputError(f"{datadir} holds no {name}-*.parquet, and no rows marked `{name}`. {ADVICE}")
    used = {piece.path for found in pieces for piece in found}
    # A file named for training belongs to its series, even if a column holds out every row.
    used |= {path for path, splits in marks.items() if SplitName.TRAIN in splits}
    for folder in sorted({path.parent for path in used}):
        complete_series([path for path in used if path.parent == folder])
    train, evaluation = map(_shards, pieces)
    for shard in train + evaluation:
        if shard.length != train[0].length:
            raise InputError(
                f"{shard.path} has rows of {shard.length} tokens, but {train[0].path} has rows of {train[0].length}"
            )
    return train, evaluation, train[0].length


def _parquet_files(datadir: Path) -> list[Path]:
    files = sorted(files_under(datadir))
    paths = [path for path in files if path.suffix.lower() in PARQUET_SUFFIXES]
    if not paths and (pickles := [path for path in files if path.suffix.lower() == ".npy"]):
        refuse_lfs_pointer(pickles[0])
        raise InputError(
            f"{datadir} holds no parquet. NVIDIA's .npy files are pickles, which are never loaded. {ADVICE}"
        )
    others = [path for path in files if _OTHER_FORMATS & {*path.suffixes} and path not in paths]
    marked = [path for path in others if splits_in(str(path.relative_to(datadir)))]
    downloaded = {path.name for path in paths if path.parent == datadir / "data"}
    copies = [path for path in paths if path.parent == datadir and path.name in downloaded]
    report_unused({"only parquet is read": marked, f"{datadir / 'data'} has the same names": copies})
    return [path for path in paths if path not in copies]


def _pieces(path: Path, marks: set[SplitName]) -> list[tuple[_Piece, SplitName]]:
    """Assign the file's rows to splits. If its name holds it out, that overrides any column."""
    splits = _row_splits(path) if not marks or SplitName.TRAIN in marks else None
    if not splits:
        return [(_Piece(path), only_split(path, marks))]
    found, by_row = sorted(set(splits)), np.array(splits)
    return [(_Piece(path, np.flatnonzero(by_row == split) if len(found) > 1 else None), split) for split in found]


def _row_splits(path: Path) -> list[SplitName] | None:
    """Return each row's split, if a column states it. Other columns may hold samples, so use only their statistics."""
    with reading(path), pq.ParquetFile(path) as file:
        if not file.metadata.num_rows or "input_ids" not in file.schema_arrow.names:
            return None
        examples = {}
        for number, column in enumerate(file.schema):
            if not column.max_repetition_level:
                statistics = file.metadata.row_group(0).column(number).statistics
                examples[column.path] = statistics.min if statistics and column.logical_type.type == "STRING" else None

        def cells(name: str) -> list[Any]:
            table = file.read([name], use_threads=False)
            while pa.types.is_struct(table.field(0).type):
                table = table.flatten()
            return table.column(0).to_pylist()

        return splits_by_column(path, examples, cells)


def _shards(pieces: list[_Piece]) -> list[ParquetShard]:
    shards, empty = [], []
    for piece in pieces:
        with reading(piece.path):
            footer = pq.read_metadata(piece.path)
        if not footer.num_rows:
            empty.append(piece.path)
            continue
        shard = parquet_shard(piece.path, footer)
        shards.append(shard if piece.rows is None else replace(shard, count=len(piece.rows), rows=piece.rows))
    if not shards:
        raise InputError(f"{empty[0]} holds no rows")
    report_unused({"no rows": empty})
    return shards
