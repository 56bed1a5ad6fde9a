"""Work out which folders of a data set are splits and which are classes."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.split_names import ALIASES, SplitName, evaluated_split, split_called, split_in, splits_in, words
from mlperf_train.errors import InputError

_MAX_SPLITS = 10  # More folders than this are classes, even if some of their subfolders have the same names.


@dataclass(frozen=True)
class Layout:
    train: list[Folder]  # Class folders. Several may have the same name.
    evaluation: list[Folder]  # Empty if there is no evaluation folder above the class folders.
    parents: list[Folder]  # The folders that contain the class folders.
    unused: list[Folder] = field(default_factory=list)


def find_layout(root: Folder, in_a_split: bool = False) -> Layout:
    """`in_a_split` says that `root` is a training folder, whose classes may have subfolders of the same names."""
    root = _unwrapped(root)
    splits = {folder: split for folder in root.folders if (split := _split_of(folder)) is not None}
    if len(root.folders) > _MAX_SPLITS:
        splits = {folder: split for folder, split in splits.items() if split_called(folder.name) is not None}
    evaluation = _chosen(splits, evaluated_split(splits.values()))
    train = [folder for folder in _chosen(splits, SplitName.TRAIN) if folder.holds_folders]
    others = [folder for folder in root.folders if folder not in train + evaluation]
    if train and evaluation:
        return _divided(root, [inner for split in train for inner in _classes_of(split)], train, evaluation, others)
    if train and (not others or (split_called(train[0].name) is not None and len(_unwrapped(train[0]).folders) > 1)):
        return _training_only(root, train, others, splits)
    _reject_splits_without_classes(root, splits)
    classes = [folder for folder in root.folders if folder not in splits or not folder.holds_folders]
    if evaluation and _names(_unwrapped(evaluation[0]).folders) & _names(classes):
        return _divided(root, classes, [], evaluation, [each for each in others if each not in classes])
    _reject_splits_as_classes(root, in_a_split)
    return Layout(root.folders, [], [root])


def splits_within(classes: list[Folder]) -> list[list[SplitName]] | None:
    """Return each image's split, if folders inside the classes, or else file names, mark some for evaluation."""

    def by_folder(image: str, of_the_class: list[str]) -> SplitName:
        """Ignore the class name if a folder repeats it, as in `cat/cat_test/`."""
        names = (" ".join(word for word in words(name) if word not in of_the_class) for name in image.split("/")[:-1])
        return max(filter(None, map(split_called, (*names, *image.split("/")[:-1]))), default=SplitName.TRAIN)

    def by_name(image: str, of_the_class: set[SplitName]) -> SplitName:
        return min(splits_in(Path(image).stem) - of_the_class, default=SplitName.TRAIN)

    marks = [[by_folder(image, words(folder.name)) for image in folder.images] for folder in classes]
    if any(split.is_held_out for splits in marks for split in splits):
        return marks
    marks = [[by_name(image, splits_in(folder.name)) for image in folder.images] for folder in classes]
    divided = sum(SplitName.TRAIN in splits and evaluated_split(splits) is not None for splits in marks)
    return marks if divided > len(classes) / 2 else None  # A stray test.jpg marks nothing.


def _unwrapped(folder: Folder) -> Folder:
    """Skip wrapper folders, which archives often add when they are unpacked."""
    while len(folder.folders) == 1 and folder.holds_folders and folder.folders[0].holds_folders:
        inner = folder.folders[0]
        if split_called(inner.name) == SplitName.TRAIN and split_in(folder.name) != SplitName.TRAIN:
            break
        folder = inner
    return folder


def _split_of(folder: Folder) -> SplitName | None:
    """Return the split that the folder is named for. `train_test` contains splits and is not one itself."""
    return None if {SplitName.TRAIN, SplitName.TEST} <= splits_in(folder.name) else split_in(folder.name)


def _chosen(splits: dict[Folder, SplitName], wanted: SplitName | None) -> list[Folder]:
    """Return the folder with the plainest name for the split, or all folders of a numbered series."""
    folders = [folder for folder, split in splits.items() if split == wanted]
    if plain := [folder for name in ALIASES for folder in folders if folder.name.lower() == name]:
        return plain[:1]
    folders = [folder for folder in folders if folder.holds_folders] or folders[:1]
    if len({re.sub(r"\d+", "", folder.name) for folder in folders}) > 1:
        plain = [folder for folder in folders if split_called(folder.name) is not None]
        if len(plain) == 1:
            return plain
        if len(splits) > len(folders) or _shared_names(folders):
            raise InputError(f"{_describe(folders)}, which may each be the split to use: name one train/ or val/")
    return folders


def _classes_of(split: Folder) -> list[Folder]:
    root = _unwrapped(split)
    if not root.folders:
        raise InputError(f"{root.path} has no class folders: sort its images into one folder for each class")
    _reject_splits_as_classes(root, in_a_split=True)
    return root.folders


def _divided(
    root: Folder, classes: list[Folder], train: list[Folder], evaluation: list[Folder], unused: list[Folder]
) -> Layout:
    held_out = [inner for split in evaluation for inner in _classes_of(split)]
    return Layout(classes, held_out, [*map(_unwrapped, train + evaluation), root], unused)


def _training_only(root: Folder, train: list[Folder], others: list[Folder], splits: dict[Folder, SplitName]) -> Layout:
    if unnamed := [folder for folder in others if folder not in splits]:
        raise InputError(
            f"{_describe(train + unnamed)}, which may be splits or classes. If they are splits, name them train/ and "
            "val/, or set DATADIR to the one to train on. If they are classes, move them all into a new train/."
        )
    for folder in root.all_folders:
        if evaluated_split([split_called(folder.name)]) and folder not in splits:
            raise InputError(f"{folder.path} has no class folders of images: fill it, or remove it to hold images out")
    inner = [find_layout(split, in_a_split=True) for split in train]
    return Layout(
        [folder for layout in inner for folder in layout.train],
        [folder for layout in inner for folder in layout.evaluation],
        [*(folder for layout in inner for folder in layout.parents), root],
        others + [folder for layout in inner for folder in layout.unused],
    )


def _reject_splits_without_classes(root: Folder, splits: dict[Folder, SplitName]) -> None:
    """Reject split folders that have no class folders. Among other classes, `train` and `valid` are class names."""
    named = [folder for folder in splits if split_called(folder.name) is not None]
    evaluation = {tuple(words(folder.name)) for folder in splits if splits[folder].is_held_out}
    divided = SplitName.TRAIN in splits.values() and bool(evaluation - {("valid",)})
    if (divided and len(splits) * 2 >= len(root.folders)) or len(named) == len(root.folders) > 1:
        raise InputError(
            f"{_describe(list(splits))}, which look like splits and not classes: "
            "name them train/ and val/, and sort the images of each into one folder for each class"
        )


def _reject_splits_as_classes(root: Folder, in_a_split: bool) -> None:
    nested = [folder for folder in root.folders if folder.holds_folders]
    for folder in nested:
        inner = _unwrapped(folder).folders
        if any(split_called(each.name) == SplitName.TRAIN and len(_unwrapped(each).folders) > 1 for each in inner):
            raise InputError(f"{folder.path} looks like a whole data set and not a class: set DATADIR to that folder")
        if len(_names(inner) & _names(root.folders) - {folder.name}) > 1:
            raise InputError(
                f"{folder.path} holds the same classes as {root.path}: name it val/ to evaluate on it, or move it away"
            )
    if not in_a_split and len(root.folders) <= _MAX_SPLITS and len(_shared_names(nested)) > 1:
        raise InputError(
            f"{_describe(nested)}, which look like splits and not classes: name them train/ and val/. "
            "If they are classes, move them all into a new train/."
        )


def _shared_names(folders: list[Folder]) -> list[str]:
    """Return the subfolder names that several folders share, which suggests that those are splits."""
    counts = Counter(name for folder in folders for name in _names(_unwrapped(folder).folders))
    return [name for name, count in counts.items() if count > 1 and split_called(name) is None]


def _names(folders: list[Folder]) -> set[str]:
    return {folder.name for folder in folders}


def _describe(folders: list[Folder]) -> str:
    return f"{folders[0].path.parent} holds {', '.join(f'{folder.name}/' for folder in folders[:5])}"
