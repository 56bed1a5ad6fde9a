"""Find a user's untokenized files, tell the split of each record, and choose the records to hold out."""

import hashlib
import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlperf_train.benchmarks.llm.checkpoint import model_folder
from mlperf_train.benchmarks.llm.token_files import divide, marks_of, only_split, report_unused
from mlperf_train.benchmarks.llm.tokenizer import chosen_tokenizer, tokenizer_in
from mlperf_train.data.formats.documents import Record, is_companion, is_json, is_text, read_paragraphs, read_records
from mlperf_train.data.listing import listed
from mlperf_train.data.split import Shard
from mlperf_train.data.split_column import splits_by_column
from mlperf_train.data.split_names import SplitName, split_called
from mlperf_train.errors import InputError, reading

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
AS_GIVEN = "as given"

_UNPROVEN = "unproven"  # A file beside samples that `prepare` built and that are not known to be the official ones.
_RECORDS_AT_ONCE = 256


@dataclass(frozen=True)
class Source:
    path: Path
    marks: frozenset[SplitName]  # The splits that its name mentions.

    def records(self, longest: int) -> Iterator[tuple[SplitName, Record]]:
        """Yield each record and its split. Plain text is cut at the first line's end after `longest` characters."""
        records = _records(self.path, longest)
        first = list(islice(records, _RECORDS_AT_ONCE))
        if not first:
            return
        field = first[0].name_of(["split"]) if SplitName.TRAIN in self.marks else None
        if not field and SplitName.TRAIN in self.marks:
            _reject_other_split_fields(self.path, first)
        for record in chain(first, records):
            split = split_called(record.text(field)) if field else only_split(self.path, {*self.marks})
            if split is None:
                raise InputError(f"{record.origin} must have train, val or test in its field {field!r}")
            yield split, record


def find_sources(files: Sequence[Path], fields: Collection[str]) -> list[Source]:
    """Return those of a folder's files that hold text. A parquet file needs a column named as one of `fields`."""
    files = [path for path in files if not is_companion(path)]
    paths = [path for path in files if is_text(path) or is_json(path) or has_text_column(path, fields)]
    if not paths:
        return []
    known = set(paths)
    unpacked = {path for path in paths if path.suffix.lower() == ".gz" and path.with_suffix("") in known}
    others = [path for path in files if path not in known]
    report_unused({"not text, JSON lines or parquet with text": others, "also unpacked": sorted(unpacked)})
    marks = marks_of([path for path in paths if path not in unpacked], loosely=False)
    if not any(split.is_held_out for splits in marks.values() for split in splits):  # A title may say `train` too.
        marks |= {path: {SplitName.TRAIN} for path in marks if is_text(path)}
    train, evaluation = divide([(path, min(splits, default=SplitName.UNUSED)) for path, splits in marks.items()])
    if not train:
        raise InputError(f"there is no text to train on, since only evaluation is named by {listed(evaluation)}")
    return [Source(path, frozenset(marks[path])) for path in train + evaluation]


def find_tokenizer(chosen: Path | None, model: str, advice: str, datadir: Path) -> Path | None:
    """Return the tokenizer that TOKENIZER_PATH names, else that of `model` if one is given, else one in DATADIR."""
    return chosen_tokenizer(chosen) or (model and tokenizer_in(model_folder(model, advice))) or tokenizer_in(datadir)


def has_text_column(path: Path, fields: Collection[str]) -> bool:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        with suppress(OSError, pa.ArrowException):
            names = {name.lower() for name in pq.read_schema(path).names}
            return "input_ids" not in names and not names.isdisjoint(fields)
    return False


def key_of(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=8).digest(), "big")


def lowest_keys(sized_keys: Iterable[tuple[int, int]], wanted: int) -> tuple[set[int], int]:
    """Return the lowest keys whose sizes reach `wanted`, and that sum.

    The choice is random, yet depends neither on the seed nor on the order, and equal texts have one fate.
    """
    heap: list[tuple[int, int]] = []
    chosen, total = set(), 0
    for key, size in sized_keys:
        if key not in chosen and (total < wanted or key < -heap[0][0]):
            heapq.heappush(heap, (-key, size))
            chosen.add(key)
            total += size
            while total - heap[0][1] >= wanted:
                negated, dropped = heapq.heappop(heap)
                chosen.remove(-negated)
                total -= dropped
    return chosen, total


def mark_unproven(folder: Path, reason: str) -> None:
    (folder / _UNPROVEN).write_text(reason)


def provenance(shards: Sequence[Shard]) -> str:
    """Return AS_GIVEN, or else why samples that `prepare` built cannot be official, whatever their number."""
    marks = (shard.path.with_name(_UNPROVEN) for shard in shards[:1])
    return next((mark.read_text() for mark in marks if mark.is_file()), AS_GIVEN)


def _records(path: Path, longest: int) -> Iterator[Record]:
    if is_text(path):
        yield from (Record(str(path), {"text": text}) for text in read_paragraphs(path, longest))
    elif is_json(path):
        yield from read_records(path)
    else:
        with reading(path), pq.ParquetFile(path, buffer_size=1 << 20) as file:
            rows = (
                row for batch in file.iter_batches(_RECORDS_AT_ONCE, use_threads=False) for row in batch.to_pylist()
            )
            yield from (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _reject_other_split_fields(path: Path, first: list[Record]) -> None:
    """Only the whole column can show what a field such as `is_test` means, and that would not fit in memory."""
    for name, value in first[0].fields.items():
        if splits_by_column(path, {name: value}, lambda field: [record.fields.get(field) for record in first]):
            raise InputError(
                f"{path} seems to assign splits in its field {name!r}: name it `split`, with the values train and val, "
                "or remove it if it means something else"
            )
