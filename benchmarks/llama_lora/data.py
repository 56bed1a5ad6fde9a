"""Which rows of which parquet files are trained on, and which are evaluated."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.llama_lora.shard import ParquetShard, parquet_shard
from mlperf_train.benchmarks.llm.token_files import divide, files_under, marks_of, name_unused, only_part
from mlperf_train.data.listing import existing_datadir, whole_series
from mlperf_train.data.parts import Part, parts_in
from mlperf_train.data.split_column import parts_by_column
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

ADVICE = (
    "The prepared GovReport set is the Hugging Face dataset regisss/scrolls_gov_report_preprocessed_mlperf_2; "
    "MLCommons members also get it as scrolls_gov_report_8k. DATADIR must hold train-*.parquet and "
    "validation-*.parquet, with the list columns input_ids and labels."
)

_SUFFIXES = (".parquet", ".parq", ".pq")
_OTHER_FORMATS = {".arrow", ".csv", ".feather", ".json", ".jsonl", ".npy", ".npz", ".pkl", ".pt", ".tsv", ".txt"}


@dataclass(frozen=True, eq=False)
class _Piece:
    path: Path
    rows: np.ndarray | None = None  # If they are not all of the file's.

    def __str__(self) -> str:
        return f"{self.path}" if self.rows is None else f"{len(self.rows):,} row(s) of {self.path}"


def find_rows(datadir: Path | None) -> tuple[list[ParquetShard], list[ParquetShard], int]:
    """The training set, the evaluation set, and the length of their rows."""
    datadir = existing_datadir(datadir, ADVICE)
    marks = marks_of(_parquet_files(datadir))
    pieces = divide([piece for path, parts in marks.items() for piece in _pieces(path, parts)])
    for found, name in zip(pieces, ("train", "validation"), strict=True):
        if not found:
            raise InputError(f"{datadir} holds no {name}-*.parquet, and no rows marked `{name}`. {ADVICE}")
    used = {piece.path for found in pieces for piece in found}
    used |= {path for path, parts in marks.items() if Part.TRAIN in parts}  # Even if a column holds all of it out.
    for folder in sorted({path.parent for path in used}):
        whole_series([path for path in used if path.parent == folder])
    train, evaluation = map(_shards, pieces)
    for shard in train + evaluation:
        if shard.length != train[0].length:
            raise InputError(
                f"{shard.path} has rows of {shard.length} tokens, and {train[0].path} of {train[0].length}"
            )
    return train, evaluation, train[0].length


def _parquet_files(datadir: Path) -> list[Path]:
    files = sorted(files_under(datadir))
    paths = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not paths and (pickles := [path for path in files if path.suffix.lower() == ".npy"]):
        refuse_lfs_pointer(pickles[0])
        raise InputError(
            f"{datadir} holds no parquet. NVIDIA's .npy files are pickles, which are never loaded. {ADVICE}"
        )
    others = [path for path in files if _OTHER_FORMATS & {*path.suffixes} and path.suffix.lower() not in _SUFFIXES]
    marked = [path for path in others if parts_in(str(path.relative_to(datadir)))]
    downloaded = {path.name for path in paths if path.parent == datadir / "data"}
    copies = [path for path in paths if path.parent == datadir and path.name in downloaded]
    name_unused({"as only parquet is read": marked, f"as {datadir / 'data'} has the same names": copies})
    return [path for path in paths if path not in copies]


def _pieces(path: Path, marks: set[Part]) -> list[tuple[_Piece, Part]]:
    """A file that is named as held out is so in every row, whatever a column says."""
    parts = _row_parts(path) if not marks or Part.TRAIN in marks else None
    if not parts:
        return [(_Piece(path), only_part(path, marks))]
    found, of_rows = sorted(set(parts)), np.array(parts)
    return [(_Piece(path, np.flatnonzero(of_rows == part) if len(found) > 1 else None), part) for part in found]


def _row_parts(path: Path) -> list[Part] | None:
    """Of the other columns, which may hold a sample's text, only the footer's statistics are seen."""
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

        return parts_by_column(path, examples, cells)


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
    name_unused({"as they hold no rows": empty})
    return shards
