"""Read the text files beside the class folders that assign images to splits, such as test.txt or splits.csv."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.split_names import SplitName, evaluated_split, is_split_list, split_called, splits_in, words
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.text import encoding_of

_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".jsonl")
_ADVICE = "write lines such as cat/1.jpg,test or sort the images into train/ and val/, or move the file away"
_nfc = partial(normalize, "NFC")  # macOS often stores accents decomposed, so names may differ from a list's.

Place = tuple[int, int]  # The index of a class, and of an image in it.


def splits_by_lists(root: Folder, classes: list[Folder]) -> list[list[SplitName]] | None:
    """Return each image's split. Unlisted images are for training, or held out if only training is listed."""
    files = list(_files_beside(root, classes))
    unread = [path for path in files if is_split_list(path.name)]
    lists = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not lists and not unread:
        return None
    places, names = _places(classes), {_nfc(folder.name) for folder in classes}
    marked: dict[Place, SplitName] = {}
    for path in lists:
        for place, split in _marks(path, places, names):
            marked[place] = max(split, marked.get(place, split))
            unread = [each for each in unread if each != path]
    others = SplitName.TRAIN if evaluated_split(marked.values()) else SplitName.TEST
    marks = [[marked.get((row, n), others) for n in range(len(folder.images))] for row, folder in enumerate(classes)]
    if marked and evaluated_split(split for splits in marks for split in splits):
        return marks
    if unread:
        raise InputError(f"{unread[0]} seems to list splits, but no image path was found in it: {_ADVICE}")
    return None


def _files_beside(folder: Folder, classes: list[Folder]) -> Iterator[Path]:
    yield from (folder.path / name for name in folder.files if not name.startswith("."))
    for inner in folder.all_folders:
        if inner not in classes:
            yield from _files_beside(inner, classes)


def _places(classes: list[Folder]) -> dict[str, list[Place]]:
    """Index the images by every way to name one: with or without its class, and with or without its suffix."""
    places = defaultdict(list)
    for row, folder in enumerate(classes):
        for number, image in enumerate(folder.images):
            for name in {_nfc(image), _nfc(str(Path(image).with_suffix("")))}:
                places[f"{_nfc(folder.name)}/{name}"].append((row, number))
                if not name.isdigit():
                    places[name].append((row, number))
    return dict(places)


def _marks(path: Path, places: dict[str, list[Place]], classes: set[str]) -> Iterator[tuple[Place, SplitName]]:
    refuse_lfs_pointer(path)
    with reading(path):
        content = path.read_bytes()
        lines = _nfc(content.decode(encoding_of(content), errors="surrogateescape")).replace("\\", "/").splitlines()
    rows = [_row(line, places, classes) for line in lines]
    by_name = splits_in(path.stem) if len(splits_in(path.stem)) == 1 else set()
    header = words("".join(lines[:1]))
    has_flag = any(word == "is" and split_called(after) is not None for word, after in pairwise(header))
    divides = has_flag or {"split", "splits"} & {*words(path.stem), *header}
    divides_somehow = divides or any(splits for _, splits in rows) or len(splits_in(path.stem)) > 1
    if splits_in(path.stem) == {SplitName.TRAIN, SplitName.VALIDATION}:  # As in Pascal VOC's and Oxford's trainval.txt.
        by_name = {SplitName.TRAIN}
    for number, (images, in_line) in enumerate(rows, 1):
        splits = by_name if evaluated_split(by_name) else in_line or by_name
        if images and (splits or divides_somehow):
            if len(splits) != 1 or any(len(image) > 1 for image in images):
                raise InputError(
                    f"{path}, line {number} seems to list splits, but does not name one image and one split: {_ADVICE}"
                )
            yield from ((image[0], min(splits)) for image in images)


def _row(line: str, places: dict[str, list[Place]], classes: set[str]) -> tuple[list[list[Place]], set[SplitName]]:
    """Return the candidate images for each path in the line, and the splits that the line names."""
    cells = [cell.strip() for cell in re.split(r"""[,;|\t"]""", line)]
    cells = [each for cell in cells for each in _fields(cell, places)]
    labels = classes.intersection(cells)
    images = [
        next((places[name] for label in labels if (name := f"{label}/{cell}") in places), found)
        for cell in cells
        if (found := _named(cell, places))
    ]
    return images, {split for cell in cells if cell not in labels and (split := split_called(cell)) is not None}


def _fields(cell: str, places: dict[str, list[Place]]) -> list[str]:
    """Split a cell at spaces, unless they are inside a path, as in `big cat/1.jpg 0`."""
    candidates = [cell], cell.rsplit(maxsplit=1)
    return next((fields for fields in candidates if cell and _named(fields[0], places)), cell.split())


def _named(cell: str, places: dict[str, list[Place]]) -> list[Place] | None:
    """Return the images that a path may mean. The path may begin anywhere above the class folder."""
    steps = cell.split("/")
    tails = ("/".join(steps[first:]) for first in range(max(1, len(steps) - 1)))
    return next((places[tail] for tail in tails if tail in places), None)
