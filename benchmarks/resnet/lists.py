"""Text files beside the class folders that say which part each image belongs to, such as test.txt or splits.csv."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.parts import Part, evaluated_part, is_a_list_of_parts, part_called, parts_in, words
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.text import encoding_of

_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".jsonl")
_ADVICE = "write lines such as cat/1.jpg,test or sort the images into train/ and val/, or move the file away"

Place = tuple[int, int]  # A class, and an image of it.


def parts_by_lists(root: Folder, classes: list[Folder]) -> list[list[Part]] | None:
    """Each image's part, if a list marks some for evaluation. Images that no list marks are for training."""
    files = list(_files_beside(root, classes))
    unread = [path for path in files if is_a_list_of_parts(path.name)]
    lists = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not lists and not unread:
        return None
    places, names = _places(classes), {folder.name for folder in classes}
    marked: dict[Place, Part] = {}
    for path in lists:
        for place, part in _marks(path, places, names):
            marked[place] = max(part, marked.get(place, part))
            unread = [each for each in unread if each != path]
    others = Part.TRAIN if evaluated_part(marked.values()) else Part.TEST  # There may be a list for training alone.
    marks = [[marked.get((row, n), others) for n in range(len(folder.images))] for row, folder in enumerate(classes)]
    if marked and evaluated_part(part for parts in marks for part in parts):
        return marks
    if unread:
        raise InputError(f"{unread[0]} seems to divide the images, and no image's path is found in it: {_ADVICE}")
    return None


def _files_beside(folder: Folder, classes: list[Folder]) -> Iterator[Path]:
    yield from (folder.path / name for name in folder.files if not name.startswith("."))
    for inner in folder.all_folders:
        if inner not in classes:
            yield from _files_beside(inner, classes)


def _places(classes: list[Folder]) -> dict[str, list[Place]]:
    """By each way to name an image: with its class or without, and with its suffix or without."""
    places = defaultdict(list)
    for row, folder in enumerate(classes):
        for number, image in enumerate(folder.images):
            for name in {image, str(Path(image).with_suffix(""))}:
                places[f"{folder.name}/{name}"].append((row, number))
                if not name.isdigit():
                    places[name].append((row, number))
    return dict(places)


def _marks(path: Path, places: dict[str, list[Place]], classes: set[str]) -> Iterator[tuple[Place, Part]]:
    refuse_lfs_pointer(path)
    with reading(path):
        content = path.read_bytes()
        lines = content.decode(encoding_of(content), errors="surrogateescape").replace("\\", "/").splitlines()
    rows = [_row(line, places, classes) for line in lines]
    by_name = parts_in(path.stem) if len(parts_in(path.stem)) == 1 else set()
    header = words("".join(lines[:1]))
    has_flag = any(word == "is" and part_called(after) is not None for word, after in pairwise(header))
    divides = has_flag or {"split", "splits"} & {*words(path.stem), *header}
    divides_somehow = divides or any(parts for _, parts in rows) or len(parts_in(path.stem)) > 1
    if parts_in(path.stem) == {Part.TRAIN, Part.VALIDATION}:  # Pascal's and Oxford's trainval.txt.
        by_name = {Part.TRAIN}
    for number, (images, in_line) in enumerate(rows, 1):
        parts = by_name if evaluated_part(by_name) else in_line or by_name
        if images and (parts or divides_somehow):
            if len(parts) != 1 or any(len(image) > 1 for image in images):
                raise InputError(
                    f"{path}, line {number} seems to divide the images, and does not give one image and its part: "
                    f"{_ADVICE}"
                )
            yield from ((image[0], min(parts)) for image in images)


def _row(line: str, places: dict[str, list[Place]], classes: set[str]) -> tuple[list[list[Place]], set[Part]]:
    """The images that a line may mean, for each that it names, and the parts that it names."""
    cells = [cell.strip() for cell in re.split(r"""[,;|\t"]""", line)]
    cells = [each for cell in cells for each in _fields(cell, places)]
    labels = classes.intersection(cells)
    images = [
        next((places[name] for label in labels if (name := f"{label}/{cell}") in places), found)
        for cell in cells
        if (found := _named(cell, places))
    ]
    return images, {part for cell in cells if cell not in labels and (part := part_called(cell)) is not None}


def _fields(cell: str, places: dict[str, list[Place]]) -> list[str]:
    """Spaces part them, unless they lie in a path, as in `big cat/1.jpg 0`."""
    return next(
        (fields for fields in ([cell], cell.rsplit(maxsplit=1)) if cell and _named(fields[0], places)), cell.split()
    )


def _named(cell: str, places: dict[str, list[Place]]) -> list[Place] | None:
    """The path may begin anywhere above the class."""
    steps = cell.split("/")
    tails = ("/".join(steps[first:]) for first in range(max(1, len(steps) - 1)))
    return next((places[tail] for tail in tails if tail in places), None)
