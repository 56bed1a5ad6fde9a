"""Read-only access to a folder tree, on disk or inside an archive."""

import gzip
import io
import json
import os
import re
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from mlperf_train.errors import InputError, reading
from mlperf_train.mllog.reader import parse_log
from mlperf_train.mllog.records import Log
from mlperf_train.mllog.streams import text_chunks

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".zip")
_MAX_ARCHIVE_BYTES = 10**9
_MAX_SMALL_FILE_BYTES = 10**6


class Listing(NamedTuple):
    folders: list[str]
    files: list[str]
    failure: str | None = None


class Files:
    """The disk."""

    def open(self, path: Path) -> io.BufferedReader:
        return path.open("rb")

    def listing(self, folder: Path) -> Listing:
        """Empty for a folder that is missing or closed to us. Pipes and broken links are left out."""
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            return Listing([], [], error.strerror)
        folders = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        return Listing(folders, [entry.name for entry in entries if os.path.isfile(entry)])  # noqa: PTH113

    def read_log(self, path: Path) -> Log:
        with reading(path), self.open(path) as file:
            return parse_log(path, text_chunks(file))

    def read_text(self, path: Path) -> str:
        content = b""
        with reading(path), self.open(path) as file:
            for chunk in text_chunks(file):
                content += chunk
                if len(content) > _MAX_SMALL_FILE_BYTES:
                    raise ValueError("it is larger than 1 MB")
        return content.decode("utf-8-sig", errors="replace")

    def read_object(self, path: Path) -> tuple[dict[str, Any], dict[str, int]]:
        """A JSON object, and the line of each field."""
        with reading(path):
            content = json.loads(text := self.read_text(path))
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
        lines = reversed(list(enumerate(text.split("\n"), start=1)))
        return content, {name: number for number, line in lines for name in re.findall(r'"([\w-]+)"\s*:', line)}

    def find(self, folder: Path, name: str) -> Path | None:
        """The file of this name, in any letter case."""
        names = self.listing(folder).files
        found = name if name in names else next((each for each in names if each.lower() == name.lower()), None)
        return folder / found if found else None


class Archive(Files):
    """A tar or zip file, seen as a folder. A tar file reads only forwards, so its members are held, compressed."""

    def __init__(self, path: Path) -> None:
        self._packed: dict[Path, bytes] = {}
        self._folders: dict[Path, set[str]] = defaultdict(set)
        self._files: dict[Path, set[str]] = defaultdict(set)
        root, self._held = absolute(path), 0
        with reading(path):
            for name, stream in _members(path):
                parts = [part for part in PurePosixPath(name).parts if part.strip("/.")]
                trail = [root.joinpath(*parts[:depth]) for depth in range(len(parts))]
                for parent, child in pairwise(trail):
                    self._folders[parent].add(child.name)
                member = root.joinpath(*parts)
                self._files[member.parent].add(member.name)
                self._packed[member] = self._pack(stream, path)

    def open(self, path: Path) -> io.BufferedReader:
        return io.BufferedReader(gzip.GzipFile(fileobj=io.BytesIO(self._packed[absolute(path)])))

    def listing(self, folder: Path) -> Listing:
        folder = absolute(folder)
        return Listing(list(self._folders.get(folder, ())), list(self._files.get(folder, ())))

    def _pack(self, stream: IO[bytes], archive: Path) -> bytes:
        packed = io.BytesIO()
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1) as writer:
            while chunk := stream.read(1 << 20):
                writer.write(chunk)
                if self._held + packed.tell() > _MAX_ARCHIVE_BYTES:
                    raise InputError(f"{archive} needs over 1 GB of memory; unpack it first")
        self._held += packed.tell()
        return packed.getvalue()


def absolute(path: Path) -> Path:
    """Without `..`, but with links left as they are: a tree's layout is in the names that lead to it."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if path.stat().st_size > _MAX_ARCHIVE_BYTES:
        raise InputError(f"{path} is over 1 GB; unpack it first")
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            yield from ((entry.filename, zipped.open(entry)) for entry in zipped.infolist() if not entry.is_dir())
    else:
        with tarfile.open(path) as tar:
            yield from ((entry.name, file) for entry in tar if entry.isfile() and (file := tar.extractfile(entry)))
