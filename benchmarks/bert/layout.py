"""Which files of a data folder are for training, which are for evaluation, and which are not used."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.data.formats.tfrecord import has_record_header
from mlperf_train.data.listing import existing_datadir, visible, whole_series
from mlperf_train.data.parts import Part, evaluated_part, part_called, parts_in
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

ADVICE = (
    "MLCommons hosts the prepared Wikipedia set (see retired_benchmarks/bert in https://github.com/mlcommons/training)."
    " DATADIR must hold the training shards part* (TFRecord or HDF5) with eval_10k, or train/ and eval/, or NVIDIA's"
    " hdf5/ or packed_data/ tree. EVALDIR names an evaluation set that lies elsewhere."
)

# The official sets lie beside other forms of the same samples, so the first of these places is used alone.
_OFFICIAL_TRAINING = [
    f"training-4320/hdf5_4320_shards_{form}" for form in ("varlength_shuffled", "varlength", "uncompressed")
]
_OFFICIAL_EVALUATION = ["eval_varlength", "eval_10k"]
_PACKED = "packed_data"

_HDF5_SUFFIXES = (".hdf5", ".hdf", ".h5")
_SUFFIXES = (*_HDF5_SUFFIXES, ".tfrecord", ".tfrecords")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_LEFTOVERS = ("~", ".bak", ".old", ".orig", ".tmp", ".part", ".partial")
_SIDECARS = (".lst", ".md5", ".sha256", ".md")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_EVAL_INSIDE_A_WORD = re.compile("(?<!medi)(?<!media)(?<!retri)(?<!prim)(?<!pr)eval")


@dataclass(frozen=True)
class Files:
    train: list[Path]
    evaluation: list[Path]
    unused: list[Path]  # A folder stands for all that is in it.


def find_files(datadir: Path | None, evaldir: Path | None) -> Files:
    datadir = existing_datadir(datadir, ADVICE)
    root = datadir / "hdf5" if (datadir / "hdf5").is_dir() else datadir
    named = _data_files(evaldir) if evaldir else []
    parts = {path: _part_of(path, root) for path in _data_files(root) if not path.is_relative_to(datadir / _PACKED)}
    packed = {path: _part_of(path, datadir / _PACKED) for path in _data_files(datadir / _PACKED)}
    train = _training_files(parts, root) or _training_files(packed, datadir / _PACKED)
    if not train:
        raise InputError(f"{datadir} holds no training shards. {ADVICE}")
    evaluation = named if evaldir else _evaluation_files(parts | packed, root)
    if not evaluation:
        raise InputError(f"{f'EVALDIR={evaldir}' if evaldir else datadir} holds no evaluation set. {ADVICE}")
    if evaldir not in evaluation:  # Other names may be those of shards that were taken out of the training series.
        whole_series([path for path in evaluation if _marks(path.name)])
    used = {place for path in train + evaluation for place in (path, *path.parents)}
    unused = [path for place in (datadir, evaldir) if place and place.is_dir() for path in _unused(place, used)]
    return Files(whole_series(train), evaluation, list(dict.fromkeys(unused)))


def is_hdf5(path: Path) -> bool:
    if path.suffix.lower() in _HDF5_SUFFIXES:
        return True
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def _training_files(parts: dict[Path, Part | None], root: Path) -> list[Path]:
    """Files with no mark count only where no folder is marked for training, and those at the top come first."""
    candidates = [path for path, part in parts.items() if part in (None, Part.TRAIN)]
    marked = [path for path in candidates if parts[path] is Part.TRAIN]
    at_the_top = [path for path in candidates if path.parent == root]
    in_folders = any(path.parent != root for path in marked)
    return _first_place(candidates, root, _OFFICIAL_TRAINING) or (marked if in_folders else at_the_top or candidates)


def _evaluation_files(parts: dict[Path, Part | None], root: Path) -> list[Path]:
    chosen = Part.EVALUATION if Part.EVALUATION in parts.values() else evaluated_part(parts.values())
    files = [path for path, part in parts.items() if chosen and part is chosen]
    return _first_place(files, root, _OFFICIAL_EVALUATION) or files


def _first_place(files: list[Path], root: Path, places: list[str]) -> list[Path]:
    return next(filter(None, ([path for path in files if path.is_relative_to(root / place)] for place in places)), [])


def _part_of(path: Path, root: Path) -> Part | None:
    """A folder that is plainly held out decides. Otherwise the innermost name with a mark does."""
    *folders, name = path.relative_to(root).parts
    if held_out := next(filter(None, map(part_called, folders)), None):  # Part.TRAIN is 0.
        return held_out
    if Part.EVALUATION in (marks := _marks(name)):
        return Part.EVALUATION
    if Part.TRAIN in marks and len(marks) > 1:
        raise InputError(f"the name of {path} marks it both for training and for evaluation: rename it, or move it")
    for found in (marks, *map(_marks, reversed(folders))):
        if found == {Part.TRAIN} or (found and Part.TRAIN not in found):
            return min(found)
    return None


def _marks(name: str) -> set[Part]:
    """Names such as `max_pred_76` are usual here, and do not mean unlabelled data."""
    marks = parts_in(name) - {Part.UNUSED}
    return marks | {Part.EVALUATION} if _EVAL_INSIDE_A_WORD.search(name.lower()) else marks


def _data_files(place: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """A file that is named as the place counts as data, whatever it is called."""
    if not place.is_dir():
        return [place] if place.is_file() else []
    if place.resolve() in above or place.name == "lost+found":  # A link may lead back up.
        return []
    inside = (*above, place.resolve())
    return [
        file
        for path in visible(place)
        for file in (_data_files(path, inside) if path.is_dir() else [path] * _is_data(path))
    ]


def _is_data(path: Path) -> bool:
    """By its name, so that a damaged shard is refused and not passed over. Any other file, by its first bytes."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if suffix in _SUFFIXES or (not suffix and name.startswith(("part", "eval")) and not name.endswith(_LEFTOVERS)):
        return True
    if suffix in _COMPRESSED:
        return path.stem.lower().endswith(_SUFFIXES) and not path.with_suffix("").exists()
    if name.endswith(_LEFTOVERS + _SIDECARS) or not path.is_file():
        return False
    if not suffix or "rec" in suffix:
        refuse_lfs_pointer(path)
    return has_record_header(path) or is_hdf5(path)


def _unused(folder: Path, used: set[Path]) -> Iterator[Path]:
    for path in visible(folder):
        if path not in used:
            yield from [path] * (not path.name.lower().endswith(_SIDECARS))
        elif path.is_dir():
            yield from _unused(path, used)
