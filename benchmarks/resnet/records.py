"""Find and decode the reference's ImageNet TFRecords."""

import re
from pathlib import Path

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.formats.tfrecord import Features, TFRecordShard, find_records, has_record_header
from mlperf_train.data.images.pillow import has_image_suffix
from mlperf_train.data.listing import complete_series, listed
from mlperf_train.data.split import Sample, Split
from mlperf_train.data.split_names import SplitName, evaluated_split, split_in, words
from mlperf_train.errors import InputError, note

CLASSES = [str(label) for label in range(1000)]

_NAMED_AS_A_RECORD = re.compile(r".*(\d[-_]of[-_]\d+|\.(tf)?records?|\.tfrec)", re.IGNORECASE)


class ImageRecords(TFRecordShard):
    def decode(self, features: Features) -> Sample:
        edges = (features.get(f"image/object/bbox/{edge}", ()) for edge in ("ymin", "xmin", "ymax", "xmax"))
        label = features["image/class/label"][0] - 1  # The records number classes from 1.
        return {"image": features["image/encoded"][0], "label": label, "objects": list(zip(*edges, strict=True))}

    def contents(self, sample: Sample) -> list[bytes]:
        return [sample["image"]]


def find_record_splits(root: Folder) -> tuple[Split, Split] | None:
    """Return the splits, if there are TFRecords in `root` or in its split folders."""
    splits: dict[Path, SplitName | None] = {}
    for folder in [root, *(each for each in root.all_folders if split_in(each.name) is not None)]:
        of_folder = None if folder is root else split_in(folder.name)
        for path in filter(_is_record, (folder.path / name for name in folder.files)):
            splits[path] = max((each for each in (of_folder, split_in(path.name)) if each is not None), default=None)
    if not splits or any(_has_training_images(folder, splits) for folder in root.all_folders):
        return None
    evaluated = evaluated_split(splits.values())
    if evaluated is None:
        raise InputError(f"{root.path} holds no validation-* TFRecords")
    unnamed = [path for path, split in splits.items() if split is None]
    train = [path for path, split in splits.items() if split == SplitName.TRAIN] or unnamed
    if not train:
        raise InputError(f"{root.path} holds no train-* TFRecords")
    if unnamed and train != unnamed:
        raise InputError(f"these TFRecords need train or validation in their names: {listed(unnamed)}")
    evaluation = [path for path, split in splits.items() if split == evaluated]
    if unused := sorted(splits.keys() - {*train, *evaluation}):
        note(f"left out {len(unused):,} TFRecord file(s) of an unused split: {listed(unused)}")
    shards = [find_records(complete_series(paths), ImageRecords) for paths in (train, evaluation)]
    return Split(shards[0]), Split(shards[1])


def _has_training_images(folder: Folder, records: dict[Path, SplitName | None]) -> bool:
    """Return whether the folder has training images, which are preferred to the records made from them."""
    return (split_in(folder.name) == SplitName.TRAIN or SplitName.TRAIN not in records.values()) and folder.has_images


def _is_record(path: Path) -> bool:
    """Count a file named like a record as one, so that damage is an error. DALI's index files are excluded."""
    if path.name.startswith(".") or has_image_suffix(path.name) or "tfevents" in path.name or not path.is_file():
        return False
    is_index = {"idx", "index"} & {*words(path.parent.name)}
    return bool(_NAMED_AS_A_RECORD.fullmatch(path.name) and not is_index) or has_record_header(path)
