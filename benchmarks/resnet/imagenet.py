"""Find ImageNet as it is published: in its tar archives, partly unpacked, or in Kaggle's tree."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.resnet.folders import Folder, report_skipped
from mlperf_train.benchmarks.resnet.labels import VALIDATION_IMAGE, WORDNET_ID, label_images
from mlperf_train.benchmarks.resnet.shards import ClassFolder, LabelledImages, TarImages
from mlperf_train.data.formats.tar import list_members
from mlperf_train.data.images.pillow import has_image_suffix
from mlperf_train.data.listing import listed
from mlperf_train.data.split_names import SplitName, split_called
from mlperf_train.errors import InputError, note

_ARCHIVES = {SplitName.TRAIN: "ILSVRC2012_img_train.tar", SplitName.VALIDATION: "ILSVRC2012_img_val.tar"}
KAGGLE_FOLDERS = ("ILSVRC", "Data", "CLS-LOC")


@dataclass(frozen=True)
class _ClassArchive:
    path: Path
    members: np.ndarray


def way_to_images(root: Folder) -> list[Folder]:
    """Return the folders from `root` down to the one with the splits, through wrappers and Kaggle's tree."""
    inner = root.all_folders
    if root.name in KAGGLE_FOLDERS[:-1] or any(each.name == KAGGLE_FOLDERS[0] for each in inner):
        inner = [each for each in inner if each.name in KAGGLE_FOLDERS] or inner
    has_splits = any(_split_of(each) is not None for each in root.all_folders)
    has_data = any(name.lower().endswith((".tar", ".rec")) for name in root.files)
    is_wrapper = len(inner) == 1 and (inner[0].name in KAGGLE_FOLDERS or not has_data) and not has_splits
    return [root, *way_to_images(inner[0])] if is_wrapper else [root]


def find_published(way: list[Folder]) -> tuple[list[LabelledImages], list[LabelledImages], list[str]] | None:
    """Return both splits' shards and the classes, unless neither split is in an archive or in a flat folder."""
    training, validation = (_find(way[-1], split) for split in _ARCHIVES)
    if not any(map(_is_unsorted, (training, validation))):
        return None
    if training is None or validation is None:
        split, folder = (SplitName.VALIDATION, "val/") if training else (SplitName.TRAIN, "train/")
        raise InputError(
            f"{way[-1].path} has only half of ImageNet: it needs {_ARCHIVES[split]}, or its files in {folder}"
        )
    sources = _training_classes(training)
    if len(sources) < 2:
        where = training.path if isinstance(training, Folder) else training
        raise InputError(f"{where} needs at least two classes of images, but has {len(sources)}")
    labels = {name: label for label, name in enumerate(sorted(sources))}
    near = [*way, *_above_in_kaggles_tree(way[0]), *(each for each in way[-1].all_folders if _split_of(each))]
    return _training_shards(sources, labels), _validation_shards(validation, labels, near), list(labels)


def _split_of(folder: Folder) -> SplitName | None:
    return split_called(re.sub("(?i)^ILSVRC2012_", "", folder.name))


def _find(root: Folder, split: SplitName) -> Folder | Path | None:
    """Return the split's folder, or else its archive. Scripts often move the archive into that folder."""
    folders = [folder for folder in root.all_folders if _split_of(folder) == split]
    filled = [each for each in map(_unwrapped, folders) if _class_archives(each) or each.has_images]
    if len(filled) > 1 and all(map(_is_unsorted, filled)):
        raise InputError(f"{filled[0].path} and {filled[1].path} may each be the split to use: move one away")
    if filled:
        return min(filled, key=_is_unsorted)
    wanted = _ARCHIVES[split].lower()
    return next((each.path / name for each in (root, *folders) for name in each.files if name.lower() == wanted), None)


def _unwrapped(folder: Folder) -> Folder:
    while len(inner := folder.all_folders) == 1 and not WORDNET_ID.fullmatch(inner[0].name):
        if _is_flat(folder) or _class_archives(folder):
            break
        folder = inner[0]
    return folder


def _class_archives(folder: Folder) -> dict[str, Path]:
    """Return the archives of single classes, unless all of them have been unpacked."""
    names = (name for name in folder.files if name.endswith(".tar") and WORDNET_ID.fullmatch(name[:-4]))
    archives = {name[:-4]: folder.path / name for name in names}
    return archives if archives and archives.keys() - {each.name for each in folder.folders} else {}


def _is_flat(folder: Folder) -> bool:
    return any(map(VALIDATION_IMAGE.match, folder.files)) and not (folder.folders or WORDNET_ID.fullmatch(folder.name))


def _is_unsorted(source: Folder | Path | None) -> bool:
    """Return whether the split is in any form but class folders."""
    return _is_flat(source) or bool(_class_archives(source)) if isinstance(source, Folder) else source is not None


def _above_in_kaggles_tree(root: Folder) -> list[Folder]:
    """Return the top of Kaggle's tree, which has the labels, if `root` is inside it."""
    path = root.path.resolve()
    depths = (depth for depth in range(1, len(KAGGLE_FOLDERS) + 1) if path.parts[-depth:] == KAGGLE_FOLDERS[:depth])
    return [Folder(path.parents[depth - 1]) for depth in depths]


def _training_classes(source: Folder | Path) -> dict[str, Folder | _ClassArchive]:
    if isinstance(source, Path):
        return dict(_classes_in(source))
    archives = _class_archives(source)
    folders = [folder for folder in source.folders if folder.name not in archives]  # The others may be unfinished.
    report_skipped(folders, [] if archives else [source])
    members = list_members(list(archives.values()))
    packed = {name: _ClassArchive(path, _images(path, members[path])) for name, path in archives.items()}
    return {**{folder.name: folder for folder in folders}, **packed}


def _classes_in(path: Path) -> dict[str, _ClassArchive]:
    """Group the images by the inner archive or the folder that holds them."""
    members = _images(path, list_members([path])[path])
    rows = defaultdict(list)
    for row, name in enumerate(members["name"]):
        rows[name.rpartition(b"/")[0]].append(row)
    classes = {}
    for parent, chosen in rows.items():
        name = Path(os.fsdecode(parent)).name.removesuffix(".tar")
        if not WORDNET_ID.fullmatch(name) or name in classes:
            image = os.fsdecode(members["name"][chosen[0]])
            raise InputError(f"{path} must hold one archive such as n01440764.tar for each class, but has {image}")
        classes[name] = _ClassArchive(path, members[chosen])
    return classes


def _images(path: Path, members: np.ndarray) -> np.ndarray:
    """Return the images in the order of their names, as a folder lists them."""
    members = members[np.argsort(members["name"], kind="stable")]
    names = members["name"]
    is_image = np.fromiter((_is_image(os.fsdecode(name)) for name in names), bool, len(names))
    if repeated := [*map(os.fsdecode, names[1:][names[1:] == names[:-1]])]:
        raise InputError(f"{path} holds some files more than once: {listed(repeated)}")
    if empty := [*map(os.fsdecode, names[is_image & (members["size"] == 0)])]:
        raise InputError(f"{path} holds empty images: {listed(empty)}")
    if not is_image.any():
        raise InputError(f"{path} holds no images")
    if others := [*map(os.fsdecode, names[~is_image])]:
        note(f"skipped {len(others):,} file(s) in {path} that are not named as images: {listed(others)}")
    return members[is_image]


def _is_image(name: str) -> bool:
    return has_image_suffix(name) and not name.rpartition("/")[2].startswith(".")


def _training_shards(sources: dict[str, Folder | _ClassArchive], labels: dict[str, int]) -> list[LabelledImages]:
    shards: list[LabelledImages] = []
    for name, label in labels.items():
        if isinstance(source := sources[name], Folder):
            shards.append(ClassFolder.of(source, label))
        else:
            count, is_first = len(source.members), not shards or shards[-1].path != source.path
            of_the_class = np.full(count, label, np.int32)
            shards.append(TarImages(source.path, count, source.members, of_the_class, (source.path,) * is_first))
    return shards


def _validation_shards(source: Folder | Path, labels: dict[str, int], near: list[Folder]) -> list[LabelledImages]:
    """Order the images by class and then by name, as class folders do."""
    if isinstance(source, Path):
        members = _images(source, list_members([source])[source])
        classes, label_files = label_images([*map(os.fsdecode, members["name"])], source, near)
        numbers = np.array(_numbered(classes, labels, label_files[0]), np.int32)
        order = np.argsort(numbers, kind="stable")
        return [TarImages(source, len(order), members[order], numbers[order], (source, *label_files))]
    if not _is_flat(source):
        report_skipped(source.folders, [source])
        found = _numbered([folder.name for folder in source.folders], labels, source.path)
        return [ClassFolder.of(folder, label) for folder, label in zip(source.folders, found, strict=True)]
    classes, label_files = label_images(source.own_images, source.path, [*near, source])
    images = defaultdict(list)
    for image, label in zip(source.own_images, _numbered(classes, labels, label_files[0]), strict=True):
        images[label].append(image)
    return [ClassFolder.of(source, label, images[label]) for label in sorted(images)]


def _numbered(classes: list[str], labels: dict[str, int], source: Path) -> list[int]:
    if unknown := sorted({*classes} - labels.keys()):
        raise InputError(f"the training set lacks {len(unknown):,} class(es) that {source} has: {listed(unknown)}")
    return [labels[name] for name in classes]
