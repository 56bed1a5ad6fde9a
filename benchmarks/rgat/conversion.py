"""Turn IGBH's files into those that training reads, which the rules allow before the clock."""

import json
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from mlperf_train.benchmarks.rgat import compress
from mlperf_train.benchmarks.rgat.data import COUNTS, DTYPES, TRAIN, VALIDATION, Edges, Prepared, mapped
from mlperf_train.benchmarks.rgat.igbh import Array, Igbh, find_igbh
from mlperf_train.benchmarks.rgat.sampler import Sampler
from mlperf_train.benchmarks.rgat.settings import RgatSettings
from mlperf_train.benchmarks.rgat.sizes import Sizes
from mlperf_train.data.conversion import Conversion, Part, conversion_folder
from mlperf_train.errors import InputError

_VERSION = 1
_SPLIT_SEED, _TRAINED_FRACTION = 42, 0.6
_LARGEST = {"fp16": 65504, "fp8": 240}  # Gaudi2 reads the larger values of E4M3 as infinite.
_MEASURED_BATCHES, _MEASURED_SEEDS = (16, 64, 256, 1024, 4096), 1024


def find_conversion(settings: RgatSettings, datadir: Path) -> Conversion | None:
    """There are two conversions. The second adds the sizes of sampled batches to the folder of the first."""
    if not (datadir / COUNTS).is_file():
        igbh = find_igbh(datadir, settings.num_classes)
        arrays = [*igbh.features.values(), *igbh.edges.values()]
        files = [array.path for array in arrays] + sorted(igbh.labels.path.parent.glob("node_label_*.npy"))
        return graph_conversion(igbh, Prepared(conversion_folder("igbh", datadir, files, f"{_VERSION}"), settings))
    if (prepared := Prepared(datadir, settings)).sizes.exists():
        return None
    part = Part(prepared.sizes.name, partial(_write_sizes, prepared), 1000)
    return Conversion(f"measure the batches of NEIGHBOURS={settings.neighbours}", datadir, [part])


def graph_conversion(igbh: Igbh, prepared: Prepared) -> Conversion:
    counts, settings = igbh.counts, prepared.settings
    parts = []
    for relation in counts.relations:
        edges = next(array for stored, array in igbh.edges.items() if relation in (stored, stored.reversed()))
        size = counts.relation_bytes(relation) + 8 * counts.edge_count(relation)  # With the sorted chunks.
        parts.append(Part(relation.name, partial(compress.compress, relation, edges, counts.nodes), size))
    for kind, files in prepared.features(counts).items():
        for number, path in enumerate(files.paths):
            rows = range(files.count)[number * files.per_file :][: files.per_file]
            write = partial(_write_features, igbh.features[kind], rows, settings.feature_dtype)
            parts.append(Part(path.name, write, len(rows) * counts.features * DTYPES[settings.feature_dtype].itemsize))
    if not all(split_counts(igbh.labelled, settings.validation_frac)):
        settings.reject(f"{{}} leaves none of the {igbh.labelled:,} papers for evaluation", "validation_frac")
    parts.append(Part(prepared.seeds.name, partial(_write_seeds, igbh, settings), 16 * igbh.labelled))
    parts.append(Part(COUNTS, partial(_write_json, asdict(counts)), 1000))
    return Conversion(f"sort the edges and convert the features to {settings.feature_dtype}", prepared.folder, parts)


def split_counts(labelled: int, validation_frac: float) -> tuple[int, int]:
    return int(labelled * _TRAINED_FRACTION), int(labelled * validation_frac)


def _write_json(value: object, path: Path) -> None:
    path.write_text(json.dumps(value))


def _write_features(features: Array, rows: range, dtype: str, path: Path) -> None:
    step = max(1, compress.CHUNK // features.shape[1])
    with path.open("wb") as file:
        for first in rows[::step]:
            values = np.ascontiguousarray(features.read(slice(first, min(first + step, rows.stop))), np.float32)
            if not (fits := np.abs(values) <= _LARGEST[dtype]).all():
                row, column = np.argwhere(~fits)[0]
                limit = f"FEATURE_DTYPE={dtype} takes numbers from -{_LARGEST[dtype]} to {_LARGEST[dtype]}"
                raise InputError(f"{features.path}, row {first + row + 1}, holds {values[row, column]:g}, and {limit}")
            file.write(torch.from_numpy(values).to(DTYPES[dtype]).view(torch.uint8).numpy().data)


def _write_seeds(igbh: Igbh, settings: RgatSettings, folder: Path) -> None:
    """Split the labelled papers as the reference does. The permutation is made in a file, to bound the memory."""
    folder.mkdir()
    trained, held_out = split_counts(igbh.labelled, settings.validation_frac)
    with (scratch := folder / "permutation").open("wb") as file:  # A full disk would crash a write to a sparse map.
        for first in range(0, igbh.labelled, compress.CHUNK):
            file.write(bytes(8 * min(compress.CHUNK, igbh.labelled - first)))
    order = np.memmap(scratch, np.int64, "r+")
    torch.randperm(len(order), generator=torch.Generator().manual_seed(_SPLIT_SEED), out=torch.from_numpy(order))
    for name, places in {TRAIN: range(trained), VALIDATION: range(trained, trained + held_out)}.items():
        with (folder / name).open("wb") as file:
            for first in places[:: compress.CHUNK]:
                papers = order[first : min(first + compress.CHUNK, places.stop)]
                labels = igbh.labels.read(papers).reshape(-1)
                if (bad := np.flatnonzero(~np.isin(labels, np.arange(settings.num_classes)))).size:
                    raise InputError(
                        f"{igbh.labels.path}, row {papers[bad[0]] + 1}, holds {labels[bad[0]]:g}, and with "
                        f"NUM_CLASSES={settings.num_classes} the labels are 0 to {settings.num_classes - 1}"
                    )
                file.write(np.stack([papers, labels.astype(np.int64)], axis=1).astype(np.int32).data)
    del order, papers  # NFS keeps a deleted file while it is mapped.
    scratch.unlink()


def _write_sizes(prepared: Prepared, path: Path) -> None:
    """Sample a few batches and keep only their sizes, so that a run knows its shapes before it reads any data."""
    counts, edges, fan_out = prepared.counts(), Edges(prepared.folder), prepared.settings.fan_out
    prepared.splits(counts)
    degrees = {relation.name: _largest_degree(edges.of(relation)[0]) for relation in counts.relations}
    sampler = Sampler(Sizes(counts, fan_out, degrees), edges, compiled=prepared.settings.compile is not False)
    papers, per_seed = mapped(prepared.seeds / TRAIN, np.int32)[::2], []
    spreads: dict[str, list[float]] = {}
    for size in dict.fromkeys(min(size, len(papers)) for size in _MEASURED_BATCHES):
        starts = range(0, min(len(papers) - size + 1, max(_MEASURED_SEEDS, 2 * size)), size)
        found = [sampler.sample(papers[start : start + size], start).level_counts() for start in starts]
        levels = {kind: np.array([each[kind] for each in found]) / size for kind in counts.nodes}
        per_seed.append((size, {kind: each.mean(0).tolist() for kind, each in levels.items()}))
        if not spreads:  # The smallest size has the most batches, and the fewest merged nodes.
            spreads = {kind: (x.std(0) * size**0.5 / x.mean(0).clip(1e-9)).tolist() for kind, x in levels.items()}
    _write_json({"largest_degrees": degrees, "per_seed": per_seed, "spreads": spreads}, path)


def _largest_degree(offsets: np.ndarray) -> int:
    borders = [*range(0, len(offsets) - 1, compress.CHUNK), len(offsets) - 1]
    return max(int(np.diff(offsets[first : end + 1]).max()) for first, end in pairwise(borders))
