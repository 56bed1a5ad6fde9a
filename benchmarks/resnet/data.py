"""Find the images in DATADIR: in class folders, in ImageNet as it is published, in TFRecords or in RecordIO."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.resnet import records
from mlperf_train.benchmarks.resnet.folders import Folder, report_skipped
from mlperf_train.benchmarks.resnet.imagenet import KAGGLE_FOLDERS, find_published, way_to_images
from mlperf_train.benchmarks.resnet.layout import find_layout, splits_within
from mlperf_train.benchmarks.resnet.lists import splits_by_lists
from mlperf_train.benchmarks.resnet.recordio import find_recordio
from mlperf_train.benchmarks.resnet.shards import ClassFolder, LabelledImages
from mlperf_train.data.images.hold_out import hold_out
from mlperf_train.data.listing import existing_datadir, listed
from mlperf_train.data.split import Split
from mlperf_train.data.split_names import SplitName, evaluated_split
from mlperf_train.errors import InputError, note

ADVICE = (
    "ImageNet (ILSVRC-2012) needs an account at https://image-net.org. DATADIR must hold ILSVRC2012_img_train.tar, "
    "ILSVRC2012_img_val.tar and ILSVRC2012_devkit_t12.tar.gz, or train/<class>/*.JPEG and val/<class>/*.JPEG, or "
    "Kaggle's tree, or train.rec and val.rec, or the TFRecords train-00000-of-01024 and so on."
)

_HELD_OUT_EVERY = 5


def find_images(datadir: Path | None) -> tuple[Split, Split, list[str]]:
    """Return the training set, the evaluation set and the class names."""
    root = Folder(existing_datadir(datadir, ADVICE))
    if splits := records.find_record_splits(root):
        return *splits, records.CLASSES
    way = way_to_images(root)
    if found := find_recordio(way[-1]):
        return found
    if published := find_published(way):
        _check_classes(*published)
        return Split(published[0]), Split(published[1]), published[2]
    return _from_class_folders(way[-1] if way[-1].name == KAGGLE_FOLDERS[-1] else root)


def _from_class_folders(root: Folder) -> tuple[Split, Split, list[str]]:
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
    train, evaluation = (
        [ClassFolder.of(each, labels[each.name]) for each in folders] for folders in (layout.train, layout.evaluation)
    )
    if not evaluation:
        if not (marks := splits_within(layout.train) or splits_by_lists(root, layout.train)):
            return *hold_out(train, _every_fifth), classes
        train, evaluation = _by_marks(train, marks)
    _check_classes(train, evaluation, classes)
    return Split(train), Split(evaluation), classes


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


def _check_classes(train: Sequence[LabelledImages], evaluation: Sequence[LabelledImages], classes: list[str]) -> None:
    found = (np.concatenate([shard.labels for shard in shards]) for shards in (train, evaluation))
    untrained, unmeasured = ([classes[label] for label in np.setdiff1d(range(len(classes)), each)] for each in found)
    if untrained:
        raise InputError(f"no image is marked for training in {len(untrained):,} class(es): {listed(untrained)}")
    if unmeasured:
        problem = f"the evaluation set lacks {len(unmeasured):,} of the {len(classes):,} classes"
        if len(classes) - len(unmeasured) < max(2, len(classes) / 2):
            raise InputError(f"{problem}, so it cannot measure what is learned: add images of {listed(unmeasured)}")
        note(f"{problem}: {listed(unmeasured)}")
