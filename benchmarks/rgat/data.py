"""The folder that `prepare` builds. Files for other settings can lie side by side in it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlperf_train.benchmarks.rgat.compress import OFFSETS, SOURCES
from mlperf_train.benchmarks.rgat.schema import GraphCounts, Relation
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.data.sharded_rows import RowFiles
from mlperf_train.data.split import Read, Sample, Shard, Split
from mlperf_train.errors import InputError, reading

DTYPES = {"fp16": torch.float16, "fp8": torch.float8_e4m3fn}
COUNTS = "converted-graph.json"  # It marks such a folder.
TRAIN, VALIDATION = "train.int32", "validation.int32"
ROWS_IN_A_FILE = 2**22


@dataclass(frozen=True, eq=False)
class Seeds(Shard):
    """Each row is a paper and its label."""

    graph_files: list[Path] = field(default_factory=list)  # They are fingerprinted and evicted with the seeds.

    def open(self) -> Read:
        rows = mapped(self.path, np.int32).reshape(-1, 2)
        return lambda start, stop: [{"paper": paper, "label": label} for paper, label in rows[start:stop].tolist()]

    def files(self) -> list[Path]:
        return [self.path, *self.graph_files]

    def contents(self, sample: Sample) -> list[Any]:
        return []  # Both sets are cut from one permutation.


@dataclass(frozen=True)
class Prepared:
    folder: Path
    settings: RgatSettings

    @property
    def seeds(self) -> Path:
        return self.folder / f"seeds-{self.settings.num_classes}-{self.settings.validation_frac:g}"

    @property
    def sizes(self) -> Path:
        return self.folder / f"sizes-{'-'.join(map(str, self.settings.fan_out))}.json"

    def counts(self) -> GraphCounts:
        with reading(path := self.folder / COUNTS):
            return GraphCounts(**json.loads(path.read_text()))

    def features(self, counts: GraphCounts) -> dict[str, RowFiles]:
        def files(kind: str, rows: int) -> RowFiles:
            stem = f"{kind}-{self.settings.feature_dtype}"
            paths = [self.folder / f"{stem}-{number}" for number in range(-(-rows // ROWS_IN_A_FILE))]
            return RowFiles(paths, rows, ROWS_IN_A_FILE)

        return {kind: files(kind, rows) for kind, rows in counts.nodes.items()}

    def edge_files(self, counts: GraphCounts) -> list[Path]:
        return [self.folder / relation.name / name for relation in counts.relations for name in (OFFSETS, SOURCES)]

    def splits(self, counts: GraphCounts) -> tuple[Split, Split]:
        """Check the sizes of the files, since the sampler trusts them."""
        features, row_bytes = self.features(counts), counts.features * DTYPES[self.settings.feature_dtype].itemsize
        for files in features.values():
            for number, path in enumerate(files.paths):
                self._require(path, min(files.per_file, files.count - number * files.per_file) * row_bytes)
        for relation in counts.relations:
            self._require(self.folder / relation.name / OFFSETS, 8 * (counts.nodes[relation.destination] + 1))
        graph_files = self.edge_files(counts) + [path for files in features.values() for path in files.paths]
        train = Seeds(self.seeds / TRAIN, self._require(self.seeds / TRAIN) // 8, graph_files)
        validation = Seeds(self.seeds / VALIDATION, self._require(self.seeds / VALIDATION) // 8)
        return Split([train]), Split([validation])

    def _require(self, path: Path, wanted: int | None = None) -> int:
        if not path.is_file():
            raise InputError(f"{path} is missing: run `mlperf-train prepare` on IGBH's own files, with these settings")
        if wanted not in (None, size := path.stat().st_size):
            raise damaged(path, f"has {size:,} bytes instead of {wanted:,}")
        return size


class Edges:
    """The graph's files, mapped into memory. All processes of a node share one copy, in the page cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arrays: dict[Relation, tuple[np.ndarray, np.ndarray]] = {}

    def of(self, relation: Relation) -> tuple[np.ndarray, np.ndarray]:
        if relation not in self._arrays:
            folder = self.folder / relation.name
            offsets, sources = mapped(folder / OFFSETS, np.int64), mapped(folder / SOURCES, np.int32)
            if offsets[-1] != len(sources):
                raise damaged(folder, f"has {len(sources):,} edges instead of {offsets[-1]:,}")
            self._arrays[relation] = offsets, sources
        return self._arrays[relation]


def mapped(path: Path, dtype: type) -> np.ndarray:
    with reading(path):
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def damaged(path: Path, fault: str) -> InputError:
    return InputError(f"{path} {fault}. Delete it, and run `mlperf-train prepare` again.")
