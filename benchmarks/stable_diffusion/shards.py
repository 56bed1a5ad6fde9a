"""Webdataset shards of latent moments and captions, and the table of captions for evaluation."""

import csv
import io
import os
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlperf_train.benchmarks.pairs.table_base import Columns, MissingColumn
from mlperf_train.benchmarks.pairs.text_table import open_text
from mlperf_train.benchmarks.stable_diffusion.shape import LATENT_CHANNELS
from mlperf_train.data.formats import npy
from mlperf_train.data.formats.tar import read_members
from mlperf_train.data.pool import cached_indexes, map_files
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.cache import derived_folder
from mlperf_train.host.writing import write_file

_ROW_BYTES = 32  # An index has a row for each sample: the offset and size of its moments, then of its caption.
_PARTS = (b"npy", b"txt")
_COLUMNS = Columns("image_id", "caption")


@dataclass(frozen=True, eq=False)
class Moments(Shard):
    """Its index stays on disk, so that no process holds anything for each sample."""

    index: Path

    def open(self) -> Read:
        if not self.index.exists():  # This node does not share the cache of rank 0.
            _write_index((self.path, self.index))
        return self._read

    def contents(self, sample: Sample) -> list[Any]:
        return []

    def latent_size(self) -> int:
        """Read the header of the first array."""
        with reading(self.origin(0)), self.path.open("rb", buffering=0) as file:
            file.seek(self._rows(0, 1)[0][0])
            shape = npy.read_header(file)[0]
        if shape[:-2] not in ((1, 2 * LATENT_CHANNELS), (2 * LATENT_CHANNELS,)) or shape[-1] != shape[-2]:
            raise InputError(
                f"{self.origin(0)} has shape {list(shape)}, and square moments such as [1, 8, 64, 64] are due"
            )
        return shape[-1]

    def _rows(self, start: int, stop: int) -> list[list[int]]:
        return np.fromfile(self.index, "<i8", 4 * (stop - start), offset=_ROW_BYTES * start).reshape(-1, 4).tolist()

    def _read(self, start: int, stop: int) -> list[Sample]:
        samples = []
        with self.path.open("rb", buffering=0) as file:
            for index, (offset, size, text_offset, text_size) in enumerate(self._rows(start, stop), start):
                with reading(self.origin(index)):
                    moments = np.load(io.BytesIO(os.pread(file.fileno(), size, offset)))
                    samples.append(
                        {"moments": moments, "text": os.pread(file.fileno(), text_size, text_offset).decode()}
                    )
        return samples


def open_moments(paths: Sequence[Path]) -> list[Moments]:
    """Index the shards, which reads only the headers of their members."""
    indexes = {path: derived_folder("webdataset", [path], "1", path.parent) for path in paths}
    new = [(path, index) for path, index in indexes.items() if not index.exists()]
    map_files(_write_index, new, sum(path.stat().st_size for path, _ in new), "indexing")
    return [Moments(path, index.stat().st_size // _ROW_BYTES, index) for path, index in indexes.items()]


def _write_index(paths: tuple[Path, Path]) -> None:
    path, index = paths
    samples: dict[str, dict[bytes, tuple[int, int]]] = defaultdict(dict)
    for offset, size, name in read_members(path):
        folder, slash, base = name.rpartition(b"/")
        stem, _, suffix = base.partition(b".")  # As in webdataset, a key ends at the first dot.
        if stem and suffix:
            parts = samples[key := os.fsdecode(folder + slash + stem)]
            if parts.setdefault(suffix.lower(), (offset, size)) != (offset, size):
                raise InputError(f"{path} holds {key}.{os.fsdecode(suffix)} twice")
    if not any(b"npy" in parts for parts in samples.values()):
        raise InputError(f"{path} holds no latent moments (.npy). If it holds pictures and captions, unpack it.")
    for key, parts in samples.items():
        if missing := [part.decode() for part in _PARTS if part not in parts]:
            raise InputError(f"{path} lacks {key}.{missing[0]}: each sample needs moments and a caption")
    usual = Counter(parts[b"npy"][1] for parts in samples.values()).most_common(1)[0][0]
    if odd := next((key for key, parts in samples.items() if parts[b"npy"][1] != usual), None):
        raise InputError(f"{odd}.npy in {path} has {samples[odd][b'npy'][1]:,} bytes, and the others have {usual:,}")
    write_file(index, np.array([[parts[part] for part in _PARTS] for parts in samples.values()], "<i8").tobytes())


def write_moments(path: Path, samples: Iterable[tuple[np.ndarray, str]]) -> None:
    with tarfile.open(path, "w") as archive:
        for number, (moments, text) in enumerate(samples):
            np.save(array := io.BytesIO(), moments[None].astype(np.float32))
            for suffix, content in ("npy", array.getvalue()), ("txt", text.encode()):
                member = tarfile.TarInfo(f"{path.stem}{number:05}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


@dataclass(frozen=True, eq=False)
class Prompts(Shard):
    """The captions to make pictures for, and the mean and covariance of real pictures' features."""

    statistics: Path

    def open(self) -> Read:
        samples = [{"text": text, "number": number} for number, text in enumerate(_captions(self.path))]
        return lambda start, stop: samples[start:stop]

    def files(self) -> list[Path]:
        return [self.path, self.statistics]

    def contents(self, sample: Sample) -> list[Any]:
        return []

    def origin(self, index: int) -> str:
        return f"{self.path}, row {index + 1}"


def open_prompts(path: Path, statistics: Path) -> Prompts:
    count = int(cached_indexes(_count, [path], "captions", stride=1)[path][0])
    if count < 2:
        raise InputError(f"{path} has {count} caption(s), and FID needs at least two")
    return Prompts(path, count, statistics)


def _count(path: Path) -> np.ndarray:
    return np.array([len(_captions(path))], np.int64)


def _captions(path: Path) -> list[str]:
    refuse_lfs_pointer(path)
    try:
        with reading(path):
            captions = [text.strip() for _, text in open_text(path, _COLUMNS).rows(0)]
    except MissingColumn:  # Its advice is for tables of pictures.
        raise InputError(f"{path} needs a header with the columns {' and '.join(_COLUMNS)}") from None
    if "" in captions:
        raise InputError(f"{path}, row {captions.index('') + 1} has no caption")
    return captions


def write_prompts(path: Path, captions: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = ((number, " ".join(text.split())) for number, text in enumerate(captions))
        csv.writer(file, "excel-tab").writerows([_COLUMNS, *rows])
