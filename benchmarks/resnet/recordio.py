"""Find ImageNet as NVIDIA's entries store it: train.rec and val.rec, which MXNet's im2rec writes from class folders."""

from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.benchmarks.resnet.shards import RecordIOImages
from mlperf_train.data.formats.recordio import list_records
from mlperf_train.data.listing import listed
from mlperf_train.data.split import Split
from mlperf_train.data.split_names import SplitName, evaluated_split, split_in
from mlperf_train.errors import InputError, note, reading
from mlperf_train.host.text import encoding_of

_RECORDS_IN_A_SHARD = 4096


def find_recordio(root: Folder) -> tuple[Split, Split, list[str]] | None:
    """Return the splits and the class names, if `root` has RecordIO files and no folders of training images."""
    names = [name for name in root.files if name.lower().endswith(".rec") and not name.startswith(".")]
    if not names or _has_training_images(root):
        return None
    splits = {root.path / name: split_in(name) for name in names}
    train = _only_file(splits, SplitName.TRAIN, "train.rec")
    evaluation = _only_file(splits, evaluated_split(splits.values()) or SplitName.VALIDATION, "val.rec")
    if unused := sorted(splits.keys() - {train, evaluation}):
        note(f"left out {len(unused):,} RecordIO file(s) of an unused split: {listed(unused)}")
    trained, held_out = _sorted_records(train), _sorted_records(evaluation)
    classes = _classes(train, trained, evaluation, held_out)
    return _split(train, trained, _RECORDS_IN_A_SHARD), _split(evaluation, held_out, len(held_out)), classes


def _has_training_images(root: Folder) -> bool:
    """Return whether `root` has a training folder or class folders, which are preferred to records made from them."""
    splits = [split_in(folder.name) for folder in root.folders]
    return SplitName.TRAIN in splits or splits.count(None) > 1


def _only_file(splits: dict[Path, SplitName | None], wanted: SplitName, usual_name: str) -> Path:
    paths = [path for path, split in splits.items() if split == wanted]
    if len(paths) != 1:
        folder, found = next(iter(splits)).parent, listed([path.name for path in paths or splits])
        raise InputError(f"{folder} must hold exactly one RecordIO file such as {usual_name}, but has {found}")
    return paths[0]


def _sorted_records(path: Path) -> np.ndarray:
    """im2rec shuffles the images, but their ids keep the order of the class folders."""
    records = list_records(path)
    return records[np.argsort(records["id"], kind="stable")]


def _classes(train: Path, trained: np.ndarray, evaluation: Path, held_out: np.ndarray) -> list[str]:
    """im2rec numbers the folders of each split on their own, so a class that one lacks shifts the later labels."""
    labels, evaluated = np.unique(trained["label"]), np.unique(held_out["label"])
    if len(labels) < 2 or not np.array_equal(labels, np.arange(len(labels))):
        raise InputError(f"the labels in {train} must count two or more classes from 0, but it has {_summary(labels)}")
    if not np.array_equal(labels, evaluated):
        raise InputError(
            f"{train} has {_summary(labels)}, but {evaluation.name} has {_summary(evaluated)}, "
            "so their labels may mean different classes: write both from the same class folders"
        )
    lists = [path for path in (train.with_suffix(".lst"), evaluation.with_suffix(".lst")) if path.is_file()]
    named = {names for path in lists if (names := _folder_names(path, len(labels)))}
    if len(named) > 1:
        raise InputError(f"{lists[0]} and {lists[1].name} give the same labels to different class folders")
    return list(named.pop()) if named else [str(label) for label in range(len(labels))]


def _summary(labels: np.ndarray) -> str:
    return f"{len(labels):,} label(s) from {labels[0]:g} to {labels[-1]:g}"


def _folder_names(path: Path, count: int) -> tuple[str, ...] | None:
    """Return each label's folder from im2rec's lines of id, label and path, if the labels stand for folders."""
    with reading(path):
        content = path.read_bytes()
        rows = (line.split("\t") for line in content.decode(encoding_of(content), "surrogateescape").splitlines())
        pairs = sorted({(float(row[1]), row[2].rpartition("/")[0]) for row in rows if len(row) == 3})
    names = tuple(name for _, name in pairs)
    return names if [label for label, _ in pairs] == [*range(count)] and len({*names}) == count else None


def _split(path: Path, records: np.ndarray, shard_size: int) -> Split:
    parts = np.split(records, range(shard_size, len(records), shard_size))
    return Split(
        [
            RecordIOImages(path, len(part), part, part["label"].astype(np.int32), () if number else (path,))
            for number, part in enumerate(parts)
        ]
    )
