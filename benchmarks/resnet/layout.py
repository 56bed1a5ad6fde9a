"""Which folders are the parts of a data set, and which are its classes."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.parts import PART_NAMED, Part, evaluated_part, part_called, part_in, parts_in, words
from mlperf_train.errors import InputError

_MOST_PARTS = 10  # More folders than this are classes, even if some of their subfolders have the same names.


@dataclass(frozen=True)
class Layout:
    train: list[Folder]  # Class folders. Several may have one name.
    evaluation: list[Folder]  # None of them, if the classes are not divided by folders above them.
    holders: list[Folder]  # The folders that those lie in.
    unused: list[Folder] = field(default_factory=list)


def find_layout(root: Folder, in_a_part: bool = False) -> Layout:
    root = _unwrapped(root)
    parts = {folder: part for folder in root.folders if (part := _part_of(folder)) is not None}
    if len(root.folders) > _MOST_PARTS:
        parts = {folder: part for folder, part in parts.items() if part_called(folder.name) is not None}
    evaluation = _chosen(parts, evaluated_part(parts.values()))
    train = [folder for folder in _chosen(parts, Part.TRAIN) if folder.holds_folders]
    others = [folder for folder in root.folders if folder not in train + evaluation]
    if train and evaluation:
        return _divided(root, [inner for part in train for inner in _classes_of(part)], train, evaluation, others)
    if train and (not others or (part_called(train[0].name) is not None and len(_unwrapped(train[0]).folders) > 1)):
        return _training_part_alone(root, train, others, parts)
    _refuse_parts_without_classes(root, parts)
    classes = [folder for folder in root.folders if folder not in parts or not folder.holds_folders]
    if evaluation and _names(_unwrapped(evaluation[0]).folders) & _names(classes):
        return _divided(root, classes, [], evaluation, [each for each in others if each not in classes])
    _refuse_parts_as_classes(root, in_a_part)
    return Layout(root.folders, [], [root])


def parts_within(classes: list[Folder]) -> list[list[Part]] | None:
    """Each image's part, where folders inside the classes, or else the files' names, mark some for evaluation."""

    def by_folder(image: str, of_the_class: list[str]) -> Part:
        """A folder may repeat its class, as in `cat/cat_test/`."""
        names = (" ".join(word for word in words(name) if word not in of_the_class) for name in image.split("/")[:-1])
        return max(filter(None, map(part_called, (*names, *image.split("/")[:-1]))), default=Part.TRAIN)

    def by_name(image: str, of_the_class: set[Part]) -> Part:
        return min(parts_in(Path(image).stem) - of_the_class, default=Part.TRAIN)

    marks = [[by_folder(image, words(folder.name)) for image in folder.images] for folder in classes]
    if any(part.evaluates for parts in marks for part in parts):
        return marks
    marks = [[by_name(image, parts_in(folder.name)) for image in folder.images] for folder in classes]
    divided = sum(Part.TRAIN in parts and evaluated_part(parts) is not None for parts in marks)
    return marks if divided > len(classes) / 2 else None  # A stray test.jpg marks nothing.


def _unwrapped(folder: Folder) -> Folder:
    """Archives often unpack into a folder of their own."""
    while len(folder.folders) == 1 and folder.holds_folders and folder.folders[0].holds_folders:
        inner = folder.folders[0]
        if part_called(inner.name) == Part.TRAIN and part_in(folder.name) != Part.TRAIN:
            break
        folder = inner
    return folder


def _part_of(folder: Folder) -> Part | None:
    """`train_test` holds parts, and is none."""
    return None if {Part.TRAIN, Part.TEST} <= parts_in(folder.name) else part_in(folder.name)


def _chosen(parts: dict[Folder, Part], wanted: Part | None) -> list[Folder]:
    """The one with the plainest name, or all of a numbered series."""
    folders = [folder for folder, part in parts.items() if part == wanted]
    if plain := [folder for name in PART_NAMED for folder in folders if folder.name.lower() == name]:
        return plain[:1]
    folders = [folder for folder in folders if folder.holds_folders] or folders[:1]
    if len({re.sub(r"\d+", "", folder.name) for folder in folders}) > 1:
        plain = [folder for folder in folders if part_called(folder.name) is not None]
        if len(plain) == 1:
            return plain
        if len(parts) > len(folders) or _shared_names(folders):
            raise InputError(f"{_listing(folders)}, which may each be the part to use: name it train/ or val/")
    return folders


def _classes_of(part: Folder) -> list[Folder]:
    root = _unwrapped(part)
    if not root.folders:
        raise InputError(f"{root.path} has no class folders: sort its images into one folder for each class")
    _refuse_parts_as_classes(root, in_a_part=True)
    return root.folders


def _divided(
    root: Folder, classes: list[Folder], train: list[Folder], evaluation: list[Folder], unused: list[Folder]
) -> Layout:
    held_out = [inner for part in evaluation for inner in _classes_of(part)]
    return Layout(classes, held_out, [*map(_unwrapped, train + evaluation), root], unused)


def _training_part_alone(root: Folder, train: list[Folder], others: list[Folder], parts: dict[Folder, Part]) -> Layout:
    if unnamed := [folder for folder in others if folder not in parts]:
        raise InputError(
            f"{_listing(train + unnamed)}, which may be parts or classes. If they are parts, name them train/ and "
            "val/, or let DATADIR be the one to train on. If they are classes, move them all into a new train/."
        )
    if empty := [each for each in root.all_folders if evaluated_part([part_called(each.name)]) and each not in parts]:
        raise InputError(f"{empty[0].path} has no class folders of images: fill it, or remove it to hold some out")
    inner = [find_layout(part, in_a_part=True) for part in train]
    return Layout(
        [folder for layout in inner for folder in layout.train],
        [folder for layout in inner for folder in layout.evaluation],
        [*(folder for layout in inner for folder in layout.holders), root],
        others + [folder for layout in inner for folder in layout.unused],
    )


def _refuse_parts_without_classes(root: Folder, parts: dict[Folder, Part]) -> None:
    """Among other classes, `train` and `valid` are everyday words."""
    named = [folder for folder in parts if part_called(folder.name) is not None]
    evaluation = {tuple(words(folder.name)) for folder in parts if parts[folder].evaluates}
    divided = Part.TRAIN in parts.values() and bool(evaluation - {("valid",)})
    if (divided and len(parts) * 2 >= len(root.folders)) or len(named) == len(root.folders) > 1:
        raise InputError(
            f"{_listing(list(parts))}, which look like parts and not classes: "
            "name them train/ and val/, and sort the images of each into one folder for each class"
        )


def _refuse_parts_as_classes(root: Folder, in_a_part: bool) -> None:
    nested = [folder for folder in root.folders if folder.holds_folders]
    for folder in nested:
        inner = _unwrapped(folder).folders
        if any(part_called(each.name) == Part.TRAIN and len(_unwrapped(each).folders) > 1 for each in inner):
            raise InputError(f"{folder.path} looks like a whole data set and not a class: let DATADIR be that folder")
        if len(_names(inner) & _names(root.folders) - {folder.name}) > 1:
            raise InputError(
                f"{folder.path} holds the same classes as {root.path}: name it val/ to evaluate on it, or move it away"
            )
    if not in_a_part and len(root.folders) <= _MOST_PARTS and len(_shared_names(nested)) > 1:
        raise InputError(
            f"{_listing(nested)}, which look like parts and not classes: name them train/ and val/. "
            "If they are classes, move them all into a new train/."
        )


def _shared_names(folders: list[Folder]) -> list[str]:
    """Parts hold the same classes."""
    counts = Counter(name for folder in folders for name in _names(_unwrapped(folder).folders))
    return [name for name, count in counts.items() if count > 1 and part_called(name) is None]


def _names(folders: list[Folder]) -> set[str]:
    return {folder.name for folder in folders}


def _listing(folders: list[Folder]) -> str:
    return f"{folders[0].path.parent} holds {', '.join(f'{folder.name}/' for folder in folders[:5])}"
