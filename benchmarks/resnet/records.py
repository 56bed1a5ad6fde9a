"""The reference's TFRecords."""

import re
from pathlib import Path

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.formats.tfrecord import Features, TFRecordShard, find_records, has_record_header
from mlperf_train.data.images.pictures import has_image_suffix
from mlperf_train.data.listing import listed, whole_series
from mlperf_train.data.parts import Part, evaluated_part, part_in, words
from mlperf_train.data.split import Sample, Split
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
    """Directly in `root`, or in the folders of its parts."""
    parts: dict[Path, Part | None] = {}
    for folder in [root, *(each for each in root.all_folders if part_in(each.name) is not None)]:
        of_folder = None if folder is root else part_in(folder.name)
        for path in filter(_is_record, (folder.path / name for name in folder.files)):
            parts[path] = max((each for each in (of_folder, part_in(path.name)) if each is not None), default=None)
    if not parts or any(_is_for_training(folder, parts) for folder in root.all_folders):
        return None
    evaluated = evaluated_part(parts.values())
    if evaluated is None:
        raise InputError(f"{root.path} holds no validation-* TFRecords")
    unnamed = [path for path, part in parts.items() if part is None]
    train = [path for path, part in parts.items() if part == Part.TRAIN] or unnamed
    if not train:
        raise InputError(f"{root.path} holds no train-* TFRecords")
    if unnamed and train != unnamed:
        raise InputError(f"the name must say train or validation, for these TFRecords: {listed(unnamed)}")
    evaluation = [path for path, part in parts.items() if part == evaluated]
    if unused := sorted(parts.keys() - {*train, *evaluation}):
        note(f"left out {len(unused):,} TFRecord file(s) of a third part: {listed(unused)}")
    shards = [find_records(whole_series(paths), ImageRecords) for paths in (train, evaluation)]
    return Split(shards[0]), Split(shards[1])


def _is_for_training(folder: Folder, records: dict[Path, Part | None]) -> bool:
    """Images are preferred to the records that were made from them."""
    return (part_in(folder.name) == Part.TRAIN or Part.TRAIN not in records.values()) and folder.has_images


def _is_record(path: Path) -> bool:
    """A file that is named as a record counts as one, so that damage is an error. DALI's indexes have such names."""
    if path.name.startswith(".") or has_image_suffix(path.name) or "tfevents" in path.name or not path.is_file():
        return False
    is_index = {"idx", "index"} & {*words(path.parent.name)}
    return bool(_NAMED_AS_A_RECORD.fullmatch(path.name) and not is_index) or has_record_header(path)
