"""Find IGBH's files as they are downloaded, and read their headers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.rgat.schema import FULL, SEED_TYPE, STORED, GraphCounts, Relation
from mlperf_train.data.formats import npy
from mlperf_train.data.listing import listed
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

_FEATURES = "node_feat.npy"
_MAX_NODES = 2**31 - 2**24  # Ids have 32 bits, and so have the rows of a rank's features, with their padding.
_PAPERS_WITHOUT_VENUES = (100_000, 1_000_000, 10_000_000)  # In these sizes the reference leaves out the last two files.
_LABELLED_IN_FULL = {"node_label_2K.npy": 157_675_969, "node_label_19.npy": 227_130_858}
_PAPERS_IN_OLD_COPIES = 264_388_607


@dataclass(frozen=True)
class Array:
    """A .npy file, or one of raw float32 values with that ending."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0
    by_column: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: slice | np.ndarray) -> np.ndarray:
        """Each call maps the file anew, so that its pages do not stay in this process."""
        with reading(self.path):
            order = "F" if self.by_column else "C"
            return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)[rows])  # type: ignore[call-overload]


@dataclass(frozen=True)
class Igbh:
    features: dict[str, Array]
    edges: dict[Relation, Array]
    labels: Array

    @property
    def counts(self) -> GraphCounts:
        nodes = {kind: len(array) for kind, array in self.features.items()}
        edges = {relation.name: len(array) for relation, array in self.edges.items()}
        return GraphCounts(nodes, edges, self.features[SEED_TYPE].shape[1])

    @property
    def labelled(self) -> int:
        """The number of papers, from the first, that have labels."""
        papers = len(self.features[SEED_TYPE])
        return _LABELLED_IN_FULL[self.labels.path.name] if papers == FULL.nodes[SEED_TYPE] else papers


def find_igbh(datadir: Path, classes: int) -> Igbh:
    folder = _processed_folder(datadir)
    features = {SEED_TYPE: _features(folder / SEED_TYPE / _FEATURES)}
    papers, width = features[SEED_TYPE].shape
    if papers == _PAPERS_IN_OLD_COPIES:
        raise InputError(f"{features[SEED_TYPE].path} lacks the last papers, as copies from before November 2023 do")
    edges = {}
    for relation in STORED:
        path, kind = folder / "__".join(relation) / "edge_index.npy", relation.destination
        is_absent = not (path.exists() or (folder / kind).exists() or papers == FULL.nodes[SEED_TYPE])
        if relation in STORED[-2:] and (is_absent or papers in _PAPERS_WITHOUT_VENUES):
            continue
        edges[relation] = array = _array(path, None)
        if array.shape[1:] != (2,) or array.dtype.kind not in "iu":
            raise _wrong_form(array, "whole numbers of the shape [edges, 2]")
        features[kind] = _features(folder / kind / _FEATURES)
        if features[kind].shape[1] != width:
            raise _wrong_form(features[kind], f"{width} features for each node, as the papers have")
    if sum(map(len, features.values())) > _MAX_NODES:
        raise InputError(f"the graph in {folder} has more than {_MAX_NODES:,} nodes")
    labels = _array(folder / SEED_TYPE / f"node_label_{19 if classes == 19 else '2K'}.npy", ())
    igbh = Igbh(features, edges, labels)
    if (
        labels.shape[1:] not in ((), (1,))
        or labels.dtype.kind not in "iuf"
        or not igbh.labelled <= len(labels) <= papers
    ):
        raise _wrong_form(labels, f"a number for each of the {papers:,} papers in {features[SEED_TYPE].path}")
    return igbh


def _processed_folder(datadir: Path) -> Path:
    patterns = ("", "processed/", "*/processed/", "*/*/processed/")
    for pattern in patterns:
        found = sorted(path.parent for path in datadir.glob(f"{pattern}{SEED_TYPE}") if path.is_dir())
        if len(found) > 1:
            raise InputError(f"{datadir} holds several graphs. Set DATADIR to one of {listed(list(map(str, found)))}")
        if found:
            return found[0]
    if archive := next(datadir.glob("igb_*.tar*"), None):
        raise InputError(f"{archive} must first be unpacked, with `tar -xf`")
    raise InputError(
        f"{datadir} holds no IGBH graph: there is no SIZE/processed/{SEED_TYPE}/{_FEATURES}. "
        "`mlperf-train prepare --download` fetches the official one."
    )


def _features(path: Path) -> Array:
    array = _array(path, (FULL.features,))
    if len(array.shape) != 2 or array.dtype.kind != "f" or 0 in array.shape:
        raise _wrong_form(array, "floats of the shape [nodes, features]")
    return array


def _array(path: Path, raw_row: tuple[int, ...] | None) -> Array:
    """`raw_row` is the shape of a row if the file has no header, or None if it must have one."""
    refuse_lfs_pointer(path)
    with reading(path), path.open("rb") as file:
        size, has_header = path.stat().st_size, file.read(6) == np.lib.format.MAGIC_PREFIX
        if not has_header and raw_row is not None:
            rows, rest = divmod(size, 4 * int(np.prod(raw_row)))
            if rest or not rows:
                raise InputError(f"{path} has no .npy header, and its {size:,} bytes are not whole rows of float32")
            return Array(path, np.dtype("<f4"), (rows, *raw_row))
        file.seek(0)
        shape, by_column, dtype = npy.read_header(file)
        if file.tell() + dtype.itemsize * int(np.prod(shape)) > size:
            raise InputError(f"{path} is cut short: it lacks some of its {shape[0]:,} rows")
        return Array(path, dtype, shape or (0,), file.tell(), by_column)


def _wrong_form(array: Array, wanted: str) -> InputError:
    return InputError(f"{array.path} holds {array.dtype} of the shape {list(array.shape)}, and must hold {wanted}")
