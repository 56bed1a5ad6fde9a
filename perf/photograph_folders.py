"""Generated photographs of ImageNet's size, in ResNet's layout."""

from pathlib import Path

from mlperf_train.commands.bench.photographs import photograph, photographs

CLASSES = 10


def held_out(count: int) -> list[bytes]:
    """Return photographs from seeds that `photographs` does not use."""
    return [photograph(1000 + number) for number in range(count)]


def write_class_folders(folder: Path, count: int) -> Path:
    """Write the data set. Identical files are hard links, so that a large set needs little disk space."""
    written: dict[bytes, Path] = {}
    for part, images in {"train": photographs(count), "val": held_out(CLASSES)}.items():
        for number, image in enumerate(images):
            path = folder / part / str(number % CLASSES) / f"{number}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            if written.setdefault(image, path) == path:
                path.write_bytes(image)
            else:
                path.hardlink_to(written[image])
    return folder
