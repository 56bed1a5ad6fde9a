"""Tables of images and texts in parquet files."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.pairs.table_base import Columns, Table, choose_columns, image_name
from mlperf_train.errors import InputError, reading

_ROWS_AT_ONCE = 32
_READ_BUFFER = 1 << 20


class ParquetTable(Table):
    def rows(self, group: int) -> Iterator[tuple[Any, Any]]:
        # Buffered reading keeps one page in memory, not the whole row group.
        with pq.ParquetFile(self.path, buffer_size=_READ_BUFFER, pre_buffer=False) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, [group], list(self.columns), use_threads=False):
                yield from zip(*(batch[name].to_pylist() for name in self.columns), strict=True)

    def first_cells(self) -> dict[str, Any]:
        with pq.ParquetFile(self.path, buffer_size=_READ_BUFFER, pre_buffer=False) as file:
            others = (inner for top in file.schema_arrow if top.name not in self.columns for inner in top.flatten())
            names = [field.name for field in others if _is_text(field.type) or pa.types.is_primitive(field.type)]
            if not names:
                return {}
            first = next(file.iter_batches(1, columns=names, use_threads=False))
            return pa.table(first).flatten().to_pylist()[0]

    def cells(self, column: str) -> list[Any]:
        with pq.ParquetFile(self.path) as file:
            return file.read([column], use_threads=False).flatten()[0].to_pylist()

    def image_paths(self) -> list[str]:
        with reading(self.path), pq.ParquetFile(self.path) as file:
            kind = file.schema_arrow.field(self.columns.image).type
            if pa.types.is_struct(kind) and "path" in (field.name for field in kind):
                return list(map(image_name, self.cells(f"{self.columns.image}.path")))
        return super().image_paths()


def open_parquet(path: Path, wanted: Columns) -> Table:
    with pq.ParquetFile(path) as file:
        schema, footer = file.schema_arrow, file.metadata
    columns = choose_columns(path, schema.names, wanted)
    image, text = (schema.field(name).type for name in columns)
    is_struct = pa.types.is_struct(image) and {"bytes", "path"} & {field.name for field in image}
    if not (is_struct or _is_text(image) or "binary" in str(image).partition("<")[0]):
        raise InputError(f"{path}: column {columns.image} holds {image}, and must hold images' bytes or paths")
    if not _is_text(text):
        raise InputError(f"{path}: column {columns.text} holds {text}, and must hold one text in each row")
    sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    return ParquetTable(path, columns, (0, *accumulate(sizes)), _is_text(image))


def _is_text(kind: pa.DataType) -> bool:
    return str(kind.value_type if pa.types.is_dictionary(kind) else kind) in ("string", "large_string", "string_view")
