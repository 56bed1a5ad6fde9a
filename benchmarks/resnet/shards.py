"""Labelled images in a folder, in a tar archive or in a RecordIO file."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.formats import recordio
from mlperf_train.data.images.hold_out import Divisible
from mlperf_train.data.split import Read, Sample, Shard
from mlperf_train.errors import InputError, reading


@dataclass(frozen=True, eq=False)
class ClassFolder(Divisible):
    names: np.ndarray  # A list's reference counts would copy a million names into every forked worker.
    label: int

    @staticmethod
    def of(folder: Folder, label: int, images: list[str] | None = None) -> "ClassFolder":
        names = np.array([os.fsencode(image) for image in images or folder.images])
        return ClassFolder(folder.path, len(names), names, label)

    @property
    def labels(self) -> list[int]:
        return [self.label]

    def open(self) -> Read:
        return lambda start, stop: [self._read(index) for index in range(start, stop)]

    def files(self) -> Iterator[Path]:
        return (self.path / os.fsdecode(name) for name in self.names)

    def origin(self, index: int) -> str:
        return str(self.path / os.fsdecode(self.names[index]))

    def select(self, indices: np.ndarray) -> "ClassFolder":
        return replace(self, count=len(indices), names=self.names[indices])

    def _read(self, index: int) -> Sample:
        with reading(path := self.origin(index)):
            return {"image": Path(path).read_bytes(), "label": self.label, "objects": []}


@dataclass(frozen=True, eq=False)
class PackedImages(Shard):
    """Images that are read in place from one large file.

    Training sets are divided into many shards, so that all cores verify them. Only the first shard of a file has it
    among its `sources`, since `verify` hashes each shard's files.
    """

    places: np.ndarray  # Each image's "offset" and "size".
    labels: np.ndarray
    sources: tuple[Path, ...]

    @abstractmethod
    def unpack(self, stored: bytes) -> bytes: ...

    def open(self) -> Read:
        return self._read

    def files(self) -> list[Path]:
        return list(self.sources)

    def contents(self, sample: Sample) -> list[bytes]:
        return [sample["image"]]

    def _read(self, start: int, stop: int) -> list[Sample]:
        samples = []
        with self.path.open("rb", buffering=0) as file:
            for index, place in enumerate(self.places[start:stop], start):
                stored = os.pread(file.fileno(), place["size"], place["offset"])
                if len(stored) < place["size"]:
                    raise InputError(f"{self.origin(index)} is truncated: the file has changed")
                samples.append({"image": self.unpack(stored), "label": int(self.labels[index]), "objects": []})
        return samples


class TarImages(PackedImages):
    def unpack(self, stored: bytes) -> bytes:
        return stored

    def origin(self, index: int) -> str:
        return f"{os.fsdecode(self.places['name'][index])} in {self.path}"


class RecordIOImages(PackedImages):
    def unpack(self, stored: bytes) -> bytes:
        return recordio.image_of(stored)

    def origin(self, index: int) -> str:
        return f"{self.path}, record {self.places['id'][index]} at byte {self.places['offset'][index]}"


LabelledImages = ClassFolder | PackedImages
