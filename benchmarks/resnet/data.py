"""Images as class folders, or as the reference's TFRecords."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlperf_train.data.listing import existing_datadir, visible, whole_series
from mlperf_train.data.split import Read, Sample, Shard, Split
from mlperf_train.data.tfrecord import Features, find_records
from mlperf_train.errors import InputError, note, reading

ADVICE = (
    "ImageNet (ILSVRC-2012) needs an account at https://image-net.org. DATADIR must hold train/<class>/*.JPEG and "
    "val/<class>/*.JPEG, or the TFRecords train-00000-of-01024... and validation-00000-of-00128..."
)

_IMAGE_SUFFIXES = {".jpeg", ".jpg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_TRAIN_NAMES = ("train", "training")
_EVALUATION_NAMES = ("val", "validation", "valid", "eval", "evaluation", "test", "testing")
_HELD_OUT_EVERY = 5
_TFRECORD_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class ClassFolder(Shard):
    names: np.ndarray  # Not a list, whose reference counts would copy a million names into every worker.
    label: int

    def open(self) -> Read:
        return lambda start, stop: [self._read(index) for index in range(start, stop)]

    def files(self) -> list[Path]:
        return [self.path / os.fsdecode(name) for name in self.names]

    def origin(self, index: int) -> str:
        return str(self.path / os.fsdecode(self.names[index]))

    def _read(self, index: int) -> Sample:
        with reading(path := self.origin(index)):
            return {"image": Path(path).read_bytes(), "label": self.label, "objects": []}


def find_images(datadir: Path | None) -> tuple[Split, Split, list[str]]:
    """The training set, the evaluation set and the classes' names."""
    datadir = existing_datadir(datadir, ADVICE)
    folders = {path.name.lower(): path for path in visible(datadir) if path.is_dir()}
    train = next((folders[name] for name in _TRAIN_NAMES if name in folders and _is_part(folders[name])), None)
    evaluation = next((folders[name] for name in _EVALUATION_NAMES if name in folders), None)
    if records := _record_files(train or datadir, "train-"):
        held_out = _record_files(evaluation or datadir, "validation-")
        if not held_out:
            raise InputError(f"{evaluation or datadir} holds no validation-* TFRecords. {ADVICE}")
        train_split, evaluation_split = (Split(find_records(paths, _decode_record)) for paths in (records, held_out))
        return train_split, evaluation_split, [str(label) for label in range(_TFRECORD_CLASSES)]
    if train:
        return _from_class_folders(train, evaluation)
    if _look_like_parts(list(folders.values())):
        found = ", ".join(f"{folder.name}/" for folder in list(folders.values())[:3])
        raise InputError(f"{datadir} holds {found}, which look like parts and not classes: name them train/ and val/")
    return _from_class_folders(datadir, None)


def _look_like_parts(folders: list[Path]) -> bool:
    """Parts hold the same classes, so they share a name."""
    if len(folders) < 2 or not all(map(_is_part, folders)):
        return False
    return bool(set.intersection(*({path.name for path in visible(folder)} for folder in folders)))


def _is_part(folder: Path) -> bool:
    """A class can be called "train" too, but it holds mostly images, and not folders or records."""
    entries = visible(folder)
    images = sum(path.suffix.lower() in _IMAGE_SUFFIXES for path in entries)
    return not images or images < sum(map(Path.is_dir, entries))


def _record_files(folder: Path, prefix: str) -> list[Path]:
    paths = [path for path in visible(folder) if path.name.startswith(prefix) and "-of-" in path.name]
    paths = [path for path in paths if path.suffix in ("", ".tfrecord")]
    return whole_series(paths)


def _decode_record(features: Features) -> Sample:
    edges = (features.get(f"image/object/bbox/{edge}", ()) for edge in ("ymin", "xmin", "ymax", "xmax"))
    label = features["image/class/label"][0] - 1  # The records count classes from 1.
    return {"image": features["image/encoded"][0], "label": label, "objects": list(zip(*edges, strict=True))}


def _from_class_folders(train_root: Path, evaluation_root: Path | None) -> tuple[Split, Split, list[str]]:
    train = _class_folders(train_root)
    if len(train) < 2:
        raise InputError(f"{train_root} needs at least two class folders of images, and has {len(train)}. {ADVICE}")
    if evaluation_root:
        evaluation = _class_folders(evaluation_root)
        if not evaluation:
            raise InputError(f"{evaluation_root} has no class folders: sort its images into one folder for each class")
        if unknown := sorted(evaluation.keys() - train.keys()):
            raise InputError(f"{evaluation_root / unknown[0]} is a class that {train_root} lacks")
    else:
        evaluation = {name: images[1::_HELD_OUT_EVERY] for name, images in train.items() if len(images) > 1}
        train = {name: sorted(set(images) - set(evaluation.get(name, ()))) for name, images in train.items()}
        if not evaluation:
            raise InputError(f"{train_root} has one image in each class, which leaves none to evaluate on")
        note(f"there is no val/ folder, so every fifth image under {train_root} is held out")
    labels = {name: label for label, name in enumerate(train)}

    def split(root: Path, classes: dict[str, list[bytes]]) -> Split:
        return Split(
            [ClassFolder(root / name, len(found), np.array(found), labels[name]) for name, found in classes.items()]
        )

    return split(train_root, train), split(evaluation_root or train_root, evaluation), list(train)


def _class_folders(root: Path) -> dict[str, list[bytes]]:
    """Each class's image files. A folder without any is not a class."""
    classes = {}
    for folder in filter(Path.is_dir, visible(root)):
        images = _images(folder)
        if images:
            classes[folder.name] = [os.fsencode(image.relative_to(folder)) for image in images]
    return classes


def _images(folder: Path) -> list[Path]:
    images = []
    for path in visible(folder):
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            with reading(path):
                if not path.stat().st_size:
                    raise InputError(f"{path} is empty")
            images.append(path)
        elif path.is_dir() and not path.is_symlink():
            images += _images(path)
    return images
