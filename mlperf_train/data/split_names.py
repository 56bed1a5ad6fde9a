"""Recognise the names that users give to splits, in folder names, file names and table cells."""

import re
from collections.abc import Iterable
from enum import IntEnum


class SplitName(IntEnum):
    """A data set is evaluated on the first of VALIDATION, EVALUATION and TEST that it has."""

    TRAIN = 0
    VALIDATION = 1
    EVALUATION = 2
    TEST = 3
    UNUSED = 4

    @property
    def is_held_out(self) -> bool:
        return self not in (SplitName.TRAIN, SplitName.UNUSED)


_NAMES = {
    SplitName.TRAIN: "train training trn restval",
    SplitName.VALIDATION: "val validation valid validate validating dev devel development",
    SplitName.EVALUATION: "eval evaluation evaluate holdout heldout",
    SplitName.TEST: "test testing tst tests",
    SplitName.UNUSED: "pred predict prediction predictions inference unlabeled unlabelled unused",
}
ALIASES = {name: split for split, names in _NAMES.items() for name in names.split()}
_LIST_SUFFIXES = ("txt", "csv", "tsv", "lst", "json", "jsonl", "mat", "xlsx", "xls", "ods")
_AFFIXES = "dataset|data|set|split|images|image|imgs|img|files|samples|part|public|private|mini"
_COMPOUND = re.compile(rf"(?:{_AFFIXES})?({'|'.join(ALIASES)})?({'|'.join(ALIASES)})?(?:{_AFFIXES}|[ab])?")


def words(name: str) -> list[str]:
    """Return the lower-case words of a name: `TrainData2` and `train_data` both yield `train` and `data`."""
    found = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return re.sub(r"\b(hold|held) out\b", r"\1out", found).split()


def splits_in(name: str) -> set[SplitName]:
    """Return the splits that a name mentions: one for `trainset`, two for `trainval` and none for `contest`."""
    matches = (_COMPOUND.fullmatch(word) for word in words(name))
    return {ALIASES[word] for match in matches if match for word in match.groups() if word}


def split_in(name: str) -> SplitName | None:
    """Return the split that a name mentions. If it mentions several, training comes first."""
    return min(splits_in(name), default=None)


def split_called(name: str) -> SplitName | None:
    """Like `split_in`, but the name may say nothing else: `Test 2` and `train_images` count, but not `test tube`."""
    return split_in(name) if all(map(_COMPOUND.fullmatch, words(name))) else None


def is_split_list(name: str) -> bool:
    """Recognise a list of splits, such as `test.txt`, `val_list.mat` or `splits.json`, but not `test_results.txt`."""
    stem, _, suffix = name.rpartition(".")
    is_list = split_called(stem) is not None or bool({*words(stem)} & {"list", "ids", "images", "files"})
    divides = bool({*words(stem)} & {"split", "splits"}) or (is_list and evaluated_split([split_in(stem)]) is not None)
    return divides and suffix.lower() in _LIST_SUFFIXES and not name.startswith(".")


def evaluated_split(splits: Iterable[SplitName | None]) -> SplitName | None:
    return min((split for split in splits if split and split.is_held_out), default=None)
