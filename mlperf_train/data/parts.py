"""The names by which users mark the parts of a data set: of folders, of files, and in a table's cells."""

import re
from collections.abc import Iterable
from enum import IntEnum


class Part(IntEnum):
    """Of the parts for evaluation, the first that a data set has is used."""

    TRAIN = 0
    VALIDATION = 1
    EVALUATION = 2
    TEST = 3
    UNUSED = 4

    @property
    def evaluates(self) -> bool:
        return self not in (Part.TRAIN, Part.UNUSED)


_NAMES = {
    Part.TRAIN: "train training trn restval",
    Part.VALIDATION: "val validation valid validate validating dev devel development",
    Part.EVALUATION: "eval evaluation evaluate holdout heldout",
    Part.TEST: "test testing tst tests",
    Part.UNUSED: "pred predict prediction predictions inference unlabeled unlabelled unused",
}
PART_NAMED = {name: part for part, names in _NAMES.items() for name in names.split()}
_LIST_SUFFIXES = ("txt", "csv", "tsv", "lst", "json", "jsonl", "mat", "xlsx", "xls", "ods")
_FILLER = "dataset|data|set|split|images|image|imgs|img|files|samples|part|public|private|mini"
_GLUED = re.compile(rf"(?:{_FILLER})?({'|'.join(PART_NAMED)})?({'|'.join(PART_NAMED)})?(?:{_FILLER}|[ab])?")


def words(name: str) -> list[str]:
    """`TrainData2` and `train_data` both give `train` and `data`."""
    found = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return re.sub(r"\b(hold|held) out\b", r"\1out", found).split()


def parts_in(name: str) -> set[Part]:
    """`seg_train` and `trainset` name one part, `trainval` two, and `contest` none."""
    matches = (_GLUED.fullmatch(word) for word in words(name))
    return {PART_NAMED[word] for match in matches if match for word in match.groups() if word}


def part_in(name: str) -> Part | None:
    """The one part that the name mentions. A name that mentions training among others is for training."""
    return min(parts_in(name), default=None)


def part_called(name: str) -> Part | None:
    """Stricter: the name says nothing else, as `Test 2` and `train_images` do not, but `test tube` does."""
    return part_in(name) if all(map(_GLUED.fullmatch, words(name))) else None


def is_a_list_of_parts(name: str) -> bool:
    """Files such as `test.txt`, `val_list.mat` and `splits.json` say what to hold out. `test_results.txt` does not."""
    stem, _, suffix = name.rpartition(".")
    is_list = part_called(stem) is not None or bool({*words(stem)} & {"list", "ids", "images", "files"})
    divides = bool({*words(stem)} & {"split", "splits"}) or (is_list and evaluated_part([part_in(stem)]) is not None)
    return divides and suffix.lower() in _LIST_SUFFIXES and not name.startswith(".")


def evaluated_part(parts: Iterable[Part | None]) -> Part | None:
    return min((part for part in parts if part and part.evaluates), default=None)
