"""Sort the files of a data folder into training, evaluation and unused files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlperf_train.data.formats.tfrecord import has_record_header
from mlperf_train.data.listing import complete_series, existing_datadir, files_under, visible
from mlperf_train.data.split_names import SplitName, evaluated_split, split_called, splits_in
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer

ADVICE = (
    "`mlperf-train prepare CONFIG --download` fetches the official Wikipedia text and builds its samples. DATADIR must"
    " hold results_text.tar.gz, results4/ or your own text (.txt or .jsonl), or else samples: the shards part*"
    " (TFRecord or HDF5) with eval_10k, or train/ and eval/, or NVIDIA's hdf5/ or packed_data/ tree. EVALDIR names"
    " evaluation samples that lie elsewhere. The source is retired_benchmarks/bert in"
    " https://github.com/mlcommons/training."
)

# The official sets sit beside other formats of the same samples, so only the first location found is used.
_OFFICIAL_TRAINING = [
    f"training-4320/hdf5_4320_shards_{form}" for form in ("varlength_shuffled", "varlength", "uncompressed")
]
_OFFICIAL_EVALUATION = ["eval_varlength", "eval_10k"]
_PACKED = "packed_data"
# The official evaluation set is picked from a larger file, which the reference and NVIDIA leave beside it.
_PICKED_FROM = {"eval_intermediate": "eval_10k", "eval_all": "part_eval_10k"}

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
    splits = {path: split_of(path, root) for path in _data_files(root) if not path.is_relative_to(datadir / _PACKED)}
    packed = {path: split_of(path, datadir / _PACKED) for path in _data_files(datadir / _PACKED)}
    train = _training_files(splits, root) or _training_files(packed, datadir / _PACKED)
    if not train:
        raise InputError(f"{datadir} holds no training shards. {ADVICE}")
    evaluation = _only_picked(named if evaldir else _evaluation_files(splits | packed, root))
    if not evaluation:
        raise InputError(f"{f'EVALDIR={evaldir}' if evaldir else datadir} holds no evaluation set. {ADVICE}")
    if evaldir not in evaluation:  # Files with other names may be shards that were moved out of the training series.
        complete_series([path for path in evaluation if _marks(path.name)])
    used = {place for path in train + evaluation for place in (path, *path.parents)}
    unused = [path for place in (datadir, evaldir) if place and place.is_dir() for path in _unused(place, used)]
    return Files(complete_series(train), evaluation, list(dict.fromkeys(unused)))


def is_hdf5(path: Path) -> bool:
    if path.suffix.lower() in _HDF5_SUFFIXES:
        return True
    with reading(path), path.open("rb", buffering=0) as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def _training_files(splits: dict[Path, SplitName | None], root: Path) -> list[Path]:
    """Prefer an official folder, then marked files if a subfolder has any, then top-level files, then all others."""
    candidates = [path for path, split in splits.items() if split in (None, SplitName.TRAIN)]
    marked = [path for path in candidates if splits[path] is SplitName.TRAIN]
    at_the_top = [path for path in candidates if path.parent == root]
    in_folders = any(path.parent != root for path in marked)
    return _first_place(candidates, root, _OFFICIAL_TRAINING) or (marked if in_folders else at_the_top or candidates)


def _evaluation_files(splits: dict[Path, SplitName | None], root: Path) -> list[Path]:
    chosen = SplitName.EVALUATION if SplitName.EVALUATION in splits.values() else evaluated_split(splits.values())
    files = [path for path, split in splits.items() if chosen and split is chosen]
    return _first_place(files, root, _OFFICIAL_EVALUATION) or files


def _only_picked(files: list[Path]) -> list[Path]:
    stems = {path.stem for path in files}
    return [path for path in files if _PICKED_FROM.get(path.stem) not in stems]


def _first_place(files: list[Path], root: Path, places: list[str]) -> list[Path]:
    return next(filter(None, ([path for path in files if path.is_relative_to(root / place)] for place in places)), [])


def split_of(path: Path, root: Path) -> SplitName | None:
    """Return the file's split. A folder named only for a held-out split wins, then the innermost marked name."""
    *folders, name = path.relative_to(root).parts
    if held_out := next(filter(None, map(split_called, folders)), None):  # `filter` drops TRAIN, which is 0.
        return held_out
    if SplitName.EVALUATION in (marks := _marks(name)):
        return SplitName.EVALUATION
    if SplitName.TRAIN in marks and len(marks) > 1:
        raise InputError(f"the name of {path} marks it both for training and for evaluation: rename it, or move it")
    for found in (marks, *map(_marks, reversed(folders))):
        if found == {SplitName.TRAIN} or (found and SplitName.TRAIN not in found):
            return min(found)
    return None


def _marks(name: str) -> set[SplitName]:
    """Return the splits that a name mentions. Names such as `max_pred_76` do not mean unlabelled data here."""
    marks = splits_in(name) - {SplitName.UNUSED}
    return marks | {SplitName.EVALUATION} if _EVAL_INSIDE_A_WORD.search(name.lower()) else marks


def _data_files(place: Path) -> list[Path]:
    """Return the data files under `place`. If `place` is a file, it counts as data whatever its name."""
    if place.is_dir():
        return list(filter(is_data, files_under(place)))
    return [place] if place.is_file() else []


def is_data(path: Path) -> bool:
    """Recognise data by its name, so that a damaged shard is rejected and not skipped, or else by its first bytes."""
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
