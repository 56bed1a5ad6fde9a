"""Find the COCO files in DATADIR, and the folders of their images."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.retinanet.annotations import UNMARKED, Annotations, converted
from mlperf_train.benchmarks.retinanet.json_lists import open_text
from mlperf_train.benchmarks.retinanet.open_images import CLASSES, LABELS, SPLITS
from mlperf_train.benchmarks.retinanet.shard import CocoImages
from mlperf_train.data.images.hold_out import hold_out
from mlperf_train.data.listing import existing_datadir, listed, visible
from mlperf_train.data.split import Split
from mlperf_train.data.split_names import SplitName, evaluated_split, split_called, split_in
from mlperf_train.errors import InputError, note, reading, refuse_lfs_pointer

ADVICE = (
    f"DATADIR must hold Open Images, with train/{LABELS} and train/data/, and the same under validation/ "
    "(`mlperf-train prepare --download` fetches it), or your own images with JSON files in COCO's format."
)

_COCO_LIST = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_HEAD = 1 << 16
_SHARDS, _SHARD_IMAGES = 16, 256  # A reader keeps this many open, and `prepare` verifies them in parallel.
_HELD_OUT_EVERY = 5


def find_splits(datadir: Path | None) -> tuple[Split, Split, list[str], int]:
    """Return the training set, the evaluation set, the class names and the most boxes of a training image."""
    root = existing_datadir(datadir, ADVICE)
    train_file, evaluation_file = _coco_files(root)
    train = converted(train_file)
    classes = [name for _, name in train.categories]
    shards = shards_of(root, train)
    if train.empty_boxes:
        note(f"{train_file}: training leaves out {train.empty_boxes:,} box(es) that have no area within their image")
    if not evaluation_file:
        return *(_by_marks(shards) or hold_out(shards, _every_fifth)), classes, train.most_boxes
    evaluation = converted(evaluation_file)
    if not any(evaluation.ordinary_boxes):
        raise InputError(f"{evaluation_file} has only crowd boxes, so it cannot measure what training learns")
    held_out = shards_of(root, evaluation, train)
    return Split(shards), Split(held_out), classes, train.most_boxes


def is_open_images(classes: list[str]) -> bool:
    return classes == CLASSES


def _coco_files(root: Path) -> tuple[Path, Path | None]:
    official = [root / split / LABELS for split in SPLITS]
    if any(path.exists() for path in official):  # A search would list a million images.
        if missing := [path for path in official if not path.exists()]:
            raise InputError(f"{missing[0]} is missing. {ADVICE}")
        return official[0], official[1]
    found = sorted(path for depth in range(3) for path in root.glob("*/" * depth + "*.[jJ][sS][oO][nN]"))
    found = [path for path in found if not any(part.startswith((".", "__MACOSX")) for part in _parts(root, path))]
    found = [path for path in found if path.is_file() and _is_coco(root, path)]
    found = [path for path in found if path.name.startswith("instances")] or found  # COCO has captions beside them.
    by_split: dict[SplitName | None, list[Path]] = defaultdict(list)
    for path in found:
        by_split[_split_of(root, path)].append(path)
    if not found:
        raise InputError(f"{root} holds no COCO file. {ADVICE}")
    evaluated = evaluated_split(by_split)
    train, evaluation = by_split[SplitName.TRAIN], by_split[evaluated] if evaluated else []
    train = train or ([] if evaluation else by_split[None])
    if len(train) != 1 or len(evaluation) > 1:
        raise InputError(
            f"{root} must hold one COCO file to train on and at most one to evaluate on, with train and val in their "
            f"names or folders, but has {listed(found)}"
        )
    for path in sorted({*found} - {*train, *evaluation}):
        note(f"left out {path}: unused split")
    return train[0], evaluation[0] if evaluation else None


def _parts(root: Path, path: Path) -> tuple[str, ...]:
    return path.relative_to(root).with_suffix("").parts


def _split_of(root: Path, path: Path) -> SplitName | None:
    return next((split for split in map(split_in, reversed(_parts(root, path))) if split is not None), None)


def _is_coco(root: Path, path: Path) -> bool:
    """A file such as val.json counts even if it is damaged, since images would otherwise be held out in its place."""
    refuse_lfs_pointer(path)
    with reading(path), open_text(path) as file:
        head = file.read(_HEAD)
    is_cut_off = len(head) < _HEAD and not head.rstrip().endswith(("}", "]"))
    return bool(_COCO_LIST.search(head)) or (is_cut_off and _split_of(root, path) is not None)


def _classes_of(evaluation: Annotations, train: Annotations) -> np.ndarray:
    """Match categories by id and name, or else by name, since separate exports may number them differently."""
    names, classes = [name for _, name in train.categories], []
    for label, (number, name) in enumerate(evaluation.categories):
        if (number, name) in train.categories:
            classes.append(train.categories.index((number, name)))
        elif names.count(name) == 1:
            classes.append(names.index(name))
        elif evaluation.ordinary_boxes[label]:
            raise InputError(f"{train.source} has no single category {name!r}, which {evaluation.source} has boxes of")
        else:
            classes.append(-1)
    return np.array(classes)


def shards_of(root: Path, annotations: Annotations, train: Annotations | None = None) -> list[CocoImages]:
    count, names = annotations.images, [name for _, name in (train or annotations).categories]
    classes = _classes_of(annotations, train) if train else np.arange(len(names))
    whole = CocoImages(root, count, annotations, range(count), classes, as_displayed=not is_open_images(names))
    whole = _located(root, whole)
    borders = np.linspace(0, count, 1 + min(_SHARDS, -(-count // _SHARD_IMAGES)), dtype=int).tolist()
    shards = [replace(whole, count=stop - start, rows=range(start, stop)) for start, stop in pairwise(borders)]
    if missing := [file for shard in shards for file in shard.own_files() if not file.is_file()]:
        raise InputError(f"{annotations.source} lists {len(missing):,} image(s) that are missing: {listed(missing)}")
    return shards


def _located(root: Path, images: CocoImages) -> CocoImages:
    """Choose the first of the usual folders that holds any of a few images. A split's own folder comes first."""
    source, few = images.annotations.source, replace(images, rows=images.rows[:: 1 + images.count // 8])
    split, near = _split_of(root, source), [folder for folder in source.parents[:3] if folder.is_relative_to(root)]
    folders = []
    for base in near:
        plain = [base / "data", base / "images", base]
        if source.match(LABELS):
            folders += plain
            continue
        inner = [each for folder in plain if folder.is_dir() for each in visible(folder) if each.is_dir()]
        own = [each for each in inner if split is not None and split_in(each.name) == split]
        others = [each for each in inner if split_called(each.name) is None]
        folders += [*(each / name for each in own for name in ("", "data", "images")), *plain, *others]
    first = next(replace(few, path=Path()).own_files())
    for foreign in range(len(first.parts)):
        for folder in folders:
            if any(file.is_file() for file in replace(few, path=folder, foreign_folders=foreign).own_files()):
                return replace(images, path=folder, foreign_folders=foreign)
    raise InputError(f"{source} lists images such as {first}, which are not beside it or in a folder such as images/")


def _by_marks(shards: list[CocoImages]) -> tuple[Split, Split] | None:
    """Divide a single file's images as their entries or folders say, if they do."""
    marks = shards[0].annotations.mapped("images")["split"][:-1]
    marks = np.where(marks == UNMARKED, SplitName.TRAIN, marks)
    found = set(map(SplitName, np.unique(marks).tolist()))
    if SplitName.TRAIN not in found or not (evaluated := evaluated_split(found)):
        return None
    if unused := np.isin(marks, [SplitName.TRAIN, evaluated], invert=True).sum():
        note(f"left out {unused:,} image(s) of {shards[0].annotations.source}: unused split")

    def marked(split: SplitName) -> Split:
        chosen = (shard.select(np.flatnonzero(marks[shard.rows] == split)) for shard in shards)
        return Split([shard for shard in chosen if shard.count])

    return marked(SplitName.TRAIN), marked(evaluated)


def _every_fifth(shards: list[np.ndarray]) -> np.ndarray:
    if not (held_out := list(dict.fromkeys(np.concatenate(shards).tolist()))[1::_HELD_OUT_EVERY]):
        raise InputError("DATADIR has too few different images to hold some out")
    return np.array(held_out)
