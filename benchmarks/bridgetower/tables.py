"""Open a table of images and texts in any supported format."""

from pathlib import Path

from mlperf_train.benchmarks.bridgetower.parquet_table import open_parquet
from mlperf_train.benchmarks.bridgetower.table_base import Columns, Table
from mlperf_train.benchmarks.bridgetower.text_table import JSON_LINES, open_text
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

SUFFIXES = (".parquet", ".csv", ".tsv", *JSON_LINES)


def open_table(path: Path, wanted: Columns) -> Table:
    """Open the table and count its rows. An empty name in `wanted` selects one of the usual column names."""
    refuse_lfs_pointer(path)
    with reading(path):
        table = open_parquet(path, wanted) if path.suffix.lower() == ".parquet" else open_text(path, wanted)
    if not len(table):
        raise InputError(f"{path} holds no rows")
    return table
