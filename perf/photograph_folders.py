"""Generated photographs of ImageNet's size, in ResNet's layout."""

from pathlib import Path

from mlperf_train.bench.photographs import photographs

CLASSES = 10


def write_class_folders(folder: Path, count: int) -> Path:
    """Equal files are links to one, so that a large set needs little disk."""
    written: dict[bytes, Path] = {}
    for part, size in {"train": count, "val": CLASSES}.items():
        for number, photograph in enumerate(photographs(size)):
            path = folder / part / str(number % CLASSES) / f"{number}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            if written.setdefault(photograph, path) == path:
                path.write_bytes(photograph)
            else:
                path.hardlink_to(written[photograph])
    return folder
