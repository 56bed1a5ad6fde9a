"""A tree of folders, and the images in it. Only names, sizes and headers are read."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from mlperf_train.data.images.pillow import has_image_header, has_image_suffix
from mlperf_train.data.listing import listed
from mlperf_train.errors import InputError, note, reading, refuse_lfs_pointer

_TOOL_FOLDERS = ("__MACOSX", ".ipynb_checkpoints", ".git", ".cache", ".thumbnails", ".Trash", ".venv", "lost+found")
_POINTER_SIZES = range(120, 150)  # The size of a Git LFS pointer, in bytes.


class Folder:
    """A folder that is listed on first use. Links are followed."""

    def __init__(self, path: Path, ancestors: tuple[Path, ...] = ()) -> None:
        self.path, self.name = path, path.name
        self._chain = (*ancestors, path.resolve())

    @property
    def folders(self) -> list["Folder"]:
        """Return the subfolders that hold an image at any depth."""
        return [folder for folder in self.all_folders if folder.has_images]

    @cached_property
    def all_folders(self) -> list["Folder"]:
        inner = (self.path / name for name in self._listing[0] if not name.startswith(_TOOL_FOLDERS))
        return [Folder(path, self._chain) for path in inner if not self._is_loop(path)]

    @property
    def files(self) -> list[str]:
        return self._listing[1]

    @cached_property
    def own_images(self) -> list[str]:
        return list(filter(self._is_image, self.files))

    @cached_property
    def has_images(self) -> bool:
        return any(map(self._is_image, self.files)) or any(folder.has_images for folder in self.all_folders)

    @property
    def holds_folders(self) -> bool:
        """Return whether most images are in subfolders, as in a split folder and unlike in a class folder."""
        return bool(self.folders) and (not self.own_images or len(self.images) > 2 * len(self.own_images))

    @cached_property
    def images(self) -> list[str]:
        """Return the sorted relative paths of the images at any depth."""
        inner = [f"{folder.name}/{image}" for folder in self.folders for image in folder.images]
        return sorted(self.own_images + inner, key=lambda image: image.split("/")) if inner else self.own_images

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.all_folders:
            yield from folder.walk()

    def skipped_folders(self) -> list[Path]:
        """Return the subfolders that are not entered: those of tools, and links that loop."""
        return [self.path / name for name in sorted({*self._listing[0]} - {each.name for each in self.all_folders})]

    @cached_property
    def _listing(self) -> tuple[list[str], list[str]]:
        """Return the names of the subfolders, and the names of all other entries."""
        with reading(self.path), os.scandir(self.path) as entries:
            found = [(each.name, Path(each).is_dir() if each.is_symlink() else each.is_dir()) for each in entries]
        found.sort()
        return [name for name, is_folder in found if is_folder], [name for name, is_folder in found if not is_folder]

    def _is_loop(self, path: Path) -> bool:
        return path.is_symlink() and any(folder.is_relative_to(path.resolve()) for folder in self._chain)

    def _is_image(self, name: str) -> bool:
        """Count any file with an image suffix as an image, so that a damaged one is an error and is not skipped."""
        path = self.path / name
        if name.startswith(".") or not has_image_suffix(name):
            if not path.suffix:
                refuse_lfs_pointer(path)
            return path.is_file() and has_image_header(path)
        with reading(path):
            size = path.stat().st_size
        if not size:
            raise InputError(f"{path} is empty")
        if size in _POINTER_SIZES:
            refuse_lfs_pointer(path)
        return True


def report_skipped(classes: list[Folder], parents: list[Folder]) -> None:
    """Report the files and folders that are not used. `parents` are the folders that contain `classes`."""
    walked = [folder for each in classes for folder in each.walk()]
    empty = [folder for parent in parents for folder in parent.all_folders if not folder.has_images]
    walked += [folder for each in empty for folder in each.walk()] + parents
    others = [each.path / name for each in walked for name in sorted({*each.files} - {*each.own_images})]
    kinds = Counter(path.suffix.lower() or "without a suffix" for path in others).most_common()
    by_kind = ", ".join(f"{count:,} {kind}" for kind, count in kinds[:10])
    skipped = {
        f"file(s) that Pillow does not open as images ({by_kind})": others,
        "image(s) outside the class folders": [each.path / name for each in parents for name in each.own_images],
        "folder(s) without an image": [folder.path for folder in empty],
        "folder(s) of tools, or links that loop": [path for each in walked for path in each.skipped_folders()],
    }
    for what, paths in skipped.items():
        if paths:
            note(f"skipped {len(paths):,} {what}: {listed(paths)}")
