"""Read images from class folders, or from the reference's TFRecords."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.resnet import records
from mlperf_train.benchmarks.resnet.folders import Folder, report_skipped
from mlperf_train.benchmarks.resnet.layout import find_layout, splits_within
from mlperf_train.benchmarks.resnet.lists import splits_by_lists
from mlperf_train.data.images.hold_out import Divisible, hold_out
from mlperf_train.data.listing import existing_datadir, listed
from mlperf_train.data.split import Read, Sample, Split
from mlperf_train.data.split_names import SplitName, evaluated_split
from mlperf_train.errors import InputError, note, reading

ADVICE = (
    "ImageNet (ILSVRC-2012) needs an account at https://image-net.org. DATADIR must hold train/<class>/*.JPEG and "
    "val/<class>/*.JPEG, or the TFRecords train-00000-of-01024... and validation-00000-of-00128..."
)

_HELD_OUT_EVERY = 5


@dataclass(frozen=True, eq=False)
class ClassFolder(Divisible):
    names: np.ndarray  # A list's reference counts would copy a million names into every forked worker.
    label: int

    def open(self) -> Read:
        return lambda start, stop: [self._read(index) for index in range(start, stop)]

    def files(self) -> list[Path]:
        return [self.path / os.fsdecode(name) for name in self.names]

    def origin(self, index: int) -> str:
        return str(self.path / os.fsdecode(self.names[index]))

    def select(self, indices: np.ndarray) -> "ClassFolder":
        return replace(self, count=len(indices), names=self.names[indices])

    def _read(self, index: int) -> Sample:
        with reading(path := self.origin(index)):
            return {"image": Path(path).read_bytes(), "label": self.label, "objects": []}


def find_images(datadir: Path | None) -> tuple[Split, Split, list[str]]:
    """Return the training set, the evaluation set and the class names."""
    root = Folder(existing_datadir(datadir, ADVICE))
    if splits := records.find_record_splits(root):
        return *splits, records.CLASSES
    layout = find_layout(root)
    report_skipped(layout.train + layout.evaluation, layout.parents)
    for folder in layout.unused:
        note(f"left out {folder.path}, with {sum(len(each.files) for each in folder.walk()):,} file(s): unused split")
    classes = sorted({folder.name for folder in layout.train})
    if len(classes) < 2:
        where = layout.parents[0].path
        raise InputError(f"{where} needs at least two class folders of images, but has {len(classes)}. {ADVICE}")
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := [folder.path for folder in layout.evaluation if folder.name not in labels]:
        raise InputError(f"the training set lacks {len(unknown):,} class(es) of the evaluation set: {listed(unknown)}")
    train, evaluation = ([_shard(each, labels) for each in folders] for folders in (layout.train, layout.evaluation))
    if not evaluation:
        if not (marks := splits_within(layout.train) or splits_by_lists(root, layout.train)):
            return *hold_out(train, _every_fifth), classes
        train, evaluation = _by_marks(train, marks)
    _check_classes(train, evaluation, classes)
    return Split(train), Split(evaluation), classes


def _shard(folder: Folder, labels: dict[str, int]) -> ClassFolder:
    names = np.array([os.fsencode(image) for image in folder.images])
    return ClassFolder(folder.path, len(names), names, labels[folder.name])


def _by_marks(shards: list[ClassFolder], marks: list[list[SplitName]]) -> tuple[list[ClassFolder], list[ClassFolder]]:
    def marked(*splits: SplitName | None) -> list[ClassFolder]:
        chosen = (np.flatnonzero([split in splits for split in each]) for each in marks)
        return [shard.select(indices) for shard, indices in zip(shards, chosen, strict=True) if len(indices)]

    evaluated = evaluated_split(split for each in marks for split in each)
    if unused := [file for shard in marked(*{*SplitName} - {SplitName.TRAIN, evaluated}) for file in shard.files()]:
        note(f"left out {len(unused):,} image(s) of an unused split: {listed(unused)}")
    return marked(SplitName.TRAIN), marked(evaluated)


def _every_fifth(classes: list[np.ndarray]) -> np.ndarray:
    held_out = [list(dict.fromkeys(images.tolist()))[1::_HELD_OUT_EVERY] for images in classes]
    if sum(map(bool, held_out)) < 2:
        raise InputError("DATADIR has too few different images to hold some out: two classes must have two or more")
    return np.array([image for images in held_out for image in images])


def _check_classes(train: Sequence[ClassFolder], evaluation: Sequence[ClassFolder], classes: list[str]) -> None:
    untrained, unmeasured = (
        [classes[label] for label in sorted({*range(len(classes))} - {shard.label for shard in shards})]
        for shards in (train, evaluation)
    )
    if untrained:
        raise InputError(f"no image is marked for training in {len(untrained):,} class(es): {listed(untrained)}")
    if unmeasured:
        problem = f"the evaluation set lacks {len(unmeasured):,} of the {len(classes):,} classes"
        if len(classes) - len(unmeasured) < max(2, len(classes) / 2):
            raise InputError(f"{problem}, so it cannot measure what is learned: add images of {listed(unmeasured)}")
        note(f"{problem}: {listed(unmeasured)}")
