"""Find the classes of ImageNet's validation images, in the devkit or in TensorFlow's or Kaggle's list."""

import hashlib
import io
import re
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from mlperf_train.benchmarks.resnet.folders import Folder
from mlperf_train.data.listing import listed
from mlperf_train.errors import InputError, reading, refuse_lfs_pointer
from mlperf_train.host.text import encoding_of

WORDNET_ID = re.compile(r"n\d{8}")
VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)

_GROUND_TRUTH, _META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
_DEVKIT = re.compile(r"ILSVRC2012_devkit_t12\.(tar\.gz|tgz|tar)", re.IGNORECASE)
_LIST = re.compile(r"(?!\.).*synset_labels\.txt|LOC_val_solution\.csv", re.IGNORECASE)
_OFFICIAL_COUNT = 50_000
# The SHA-256 of the official WordNet ids, one on each line. All three published label files give it.
_OFFICIAL_DIGEST = "313fc3f23c864dde9183c9a368809065765dd1b657a6904fded44e3e46d34604"

Labels = dict[int, str]  # The WordNet id for each image's number, which counts from 1.


def label_images(images: Sequence[str], where: Path, near: Sequence[Folder]) -> tuple[list[str], list[Path]]:
    """Return the WordNet id of each of `images`, which are in `where`, and the label files from the folders `near`."""
    by_number = dict(zip(_numbers(images, where), images, strict=True))
    found = _label_files(near, where)
    for path, labels in found.items():
        _check_against_images(path, labels, by_number, where)
        _check_against_official(path, labels)
    (first, labels), *others = found.items()
    for path, other in others:
        if differing := [image for number, image in by_number.items() if other[number] != labels[number]]:
            raise InputError(f"{first} and {path} give different classes to {listed(differing)}: remove the wrong one")
    return [labels[number] for number in by_number], list(found)


def _numbers(images: Sequence[str], where: Path) -> list[int]:
    matches = [VALIDATION_IMAGE.fullmatch(PurePosixPath(image).stem) for image in images]
    if strangers := [image for image, match in zip(images, matches, strict=True) if not match]:
        raise InputError(f"{where} has images that are not among ImageNet's validation images: {listed(strangers)}")
    numbers = [int(match[1]) for match in matches if match]
    counts = Counter(numbers)
    if repeated := [image for number, image in zip(numbers, images, strict=True) if counts[number] > 1]:
        raise InputError(f"{where} has some validation images more than once: {listed(repeated)}")
    return numbers


def _check_against_images(path: Path, labels: Labels, images: dict[int, str], where: Path) -> None:
    problem = f"{path} has {len(labels):,} labels, which do not match the {len(images):,} images in {where}"
    if unlabelled := [image for number, image in images.items() if number not in labels]:
        raise InputError(f"{problem}: it has none for {listed(unlabelled)}")
    if absent := [f"ILSVRC2012_val_{number:08}.JPEG" for number in sorted(labels.keys() - images.keys())]:
        raise InputError(f"{problem}: these images are missing: {listed(absent)}")


def _check_against_official(path: Path, labels: Labels) -> None:
    """Labels in another order would pass every other check."""
    text = "".join(f"{labels[number]}\n" for number in sorted(labels))
    if len(labels) == _OFFICIAL_COUNT and hashlib.sha256(text.encode()).hexdigest() != _OFFICIAL_DIGEST:
        raise InputError(f"{path} does not have ImageNet's validation labels in their order: download it again")


def _label_files(near: Sequence[Folder], where: Path) -> dict[Path, Labels]:
    found, unusable = {}, []
    for folder in dict.fromkeys(inner for each in near for inner in _with_devkit_folders(each)):
        for path in (folder.path / name for name in folder.files if not VALIDATION_IMAGE.match(name)):
            with reading(path):
                if _LIST.fullmatch(path.name):
                    found[path] = _from_list(path)
                elif _DEVKIT.fullmatch(path.name):
                    found[path] = _from_devkit_archive(path)
                elif path.name == _GROUND_TRUTH and _META in folder.files:
                    found[path] = _from_devkit(path, path.read_bytes(), path.with_name(_META).read_bytes())
                elif path.name == _GROUND_TRUTH:
                    unusable.append(path)
    if unusable and not found:
        raise InputError(f"{unusable[0]} needs the devkit's {_META} beside it, which maps its ids to classes")
    if not found:
        raise InputError(
            f"the images in {where} have no labels: put ILSVRC2012_devkit_t12.tar.gz, Kaggle's LOC_val_solution.csv "
            "or TensorFlow's synset_labels.txt into DATADIR"
        )
    return found


def _with_devkit_folders(folder: Folder) -> Iterator[Folder]:
    yield folder
    for inner in folder.all_folders:
        if inner.name == "data" or "devkit" in inner.name.lower():
            yield from _with_devkit_folders(inner)


def _from_list(path: Path) -> Labels:
    """Read lines with an image's name and then its WordNet id, or else one id on each line, in the images' order."""
    lines = _lines(path, path.read_bytes())
    named = [(line, text, match) for line, text in lines if (match := VALIDATION_IMAGE.search(text))]
    if not named:
        return dict(enumerate(_column(path, lines, WORDNET_ID, "a WordNet id such as n01440764"), 1))
    labels: Labels = {}
    for line, text, image in named:
        if not (wnid := WORDNET_ID.search(text)):
            raise InputError(f"{path}, line {line} must give {image[0]} a WordNet id, such as n01440764")
        if labels.setdefault(int(image[1]), wnid[0]) != wnid[0]:
            raise InputError(f"{path}, line {line} gives {image[0]} a second class")
    return labels


def _from_devkit_archive(path: Path) -> Labels:
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in (_GROUND_TRUTH, _META) and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError):
        refuse_lfs_pointer(path)
        raise InputError(f"{path} is damaged or truncated: download it again") from None
    if missing := [name for name in (_GROUND_TRUTH, _META) if name not in contents]:
        raise InputError(f"{path} is not the whole devkit: it lacks {listed(missing)}")
    return _from_devkit(path, contents[_GROUND_TRUTH], contents[_META])


def _from_devkit(path: Path, ground_truth: bytes, meta: bytes) -> Labels:
    """The devkit's ids are not the ranks of the sorted WordNet ids. Only its table of synsets maps them."""
    from scipy.io import loadmat  # Its import is slow, and few runs need it.

    with reading(f"the {_META} that belongs to {path}"):
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        leaves = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if not row["num_children"]}
    ids = [*map(int, _column(path, _lines(path, ground_truth), re.compile("[0-9]+"), "one of the devkit's ids"))]
    if unknown := sorted({*ids} - leaves.keys()):
        raise InputError(f"{path} has ids that are no class in the devkit's {_META}: {listed(unknown)}")
    return {number: leaves[each] for number, each in enumerate(ids, 1)}


def _lines(path: Path, content: bytes) -> list[tuple[int, str]]:
    """Return the lines that are not empty, with their numbers."""
    refuse_lfs_pointer(path)
    lines = content.decode(encoding_of(content), errors="replace").splitlines()
    return [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip().strip('",;'))]


def _column(path: Path, lines: list[tuple[int, str]], pattern: re.Pattern[str], wanted: str) -> list[str]:
    for line, text in lines:
        if not pattern.fullmatch(text):
            raise InputError(f"{path}, line {line} must be {wanted}, but is {text[:40]!r}")
    return [text for _, text in lines]
