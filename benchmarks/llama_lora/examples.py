"""Keep tokenized examples on disk between two passes, and write rows as parquet."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.data.split_names import SplitName

_TOKENS_PER_GROUP = 1 << 16  # A shuffled read decodes a whole row group.
_SCHEMA = pa.schema({name: pa.list_(pa.int32()) for name in ("input_ids", "labels")})


class Example(NamedTuple):
    split: SplitName
    tokens: np.ndarray
    prompt: int  # This many leading tokens have no label.

    def columns(self) -> np.ndarray:
        """Return the tokens above their labels."""
        columns = np.stack([self.tokens, self.tokens])
        columns[1, : self.prompt] = IGNORED_LABEL
        return columns


class Spool:
    """Examples that can be read again, by one loop at a time."""

    def __init__(self, file: IO[bytes], examples: Iterable[Example]) -> None:
        self._file, self._count = file, 0
        for example in examples:
            pickle.dump(example, file)
            self._count += 1

    def __iter__(self) -> Iterator[Example]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


@contextmanager
def spooled(examples: Iterable[Example], folder: Path) -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=folder) as file:
        yield Spool(file, examples)


def write_rows(rows: Iterator[np.ndarray], length: int, folder: Path, split: str) -> int:
    """Write rows of tokens above labels, and return their number."""
    count = 0
    with pq.ParquetWriter(folder / f"{split}.parquet", _SCHEMA) as writer:
        while group := list(islice(rows, -(-_TOKENS_PER_GROUP // length))):
            writer.write_table(pa.table([[row[column] for row in group] for column in range(2)], schema=_SCHEMA))
            count += len(group)
    return count
