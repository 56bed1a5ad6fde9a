"""Read-only access to a folder tree, on disk or inside an archive."""

import gzip
import io
import json
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import IO, Any

from mlperf_train.errors import InputError, is_lfs_pointer, lfs_pointer_error, reading
from mlperf_train.host.text import encoding_of
from mlperf_train.mllog.reader import parse_log
from mlperf_train.mllog.records import Log
from mlperf_train.mllog.streams import text_chunks
from mlperf_train.score.inputs.skipped import skip

ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz", ".zip")
_MAX_ARCHIVE_BYTES = 10**9
_MAX_SMALL_FILE_BYTES = 10**6
_BROKEN_LINK = "it is a link that leads to no file"
_MAX_LINK_BYTES = 4096
_FIELD_NAME = re.compile(r'"([\w-]+)"\s*:')


@dataclass
class Listing:
    folders: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # Symbolic links to folders.
    unreadable: dict[str, str] = field(default_factory=dict)  # Entries that cannot be read, with the reason.
    failure: str | None = None


class Files:
    """Reads from the disk, and remembers its listings and objects. `Archive` has the same interface."""

    def __init__(self) -> None:
        self._listings: dict[Path, Listing] = {}
        self._objects: dict[Path, tuple[dict[str, Any], dict[str, int]]] = {}

    def open(self, path: Path) -> io.BufferedReader:
        return path.open("rb")

    def listing(self, folder: Path) -> Listing:
        """List a folder. If it is missing or unreadable, the listing is empty and has a `failure`."""
        if listing := self._listings.get(folder):
            return listing
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            return Listing(failure=error.strerror)
        listing = self._listings[folder] = Listing()
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                listing.folders.append(entry.name)
            elif os.path.isfile(entry):  # noqa: PTH113
                listing.files.append(entry.name)
            elif os.path.isdir(entry):  # noqa: PTH112
                listing.links.append(entry.name)
            else:
                listing.unreadable[entry.name] = _BROKEN_LINK if entry.is_symlink() else "it is not a regular file"
        return listing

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
        if is_lfs_pointer(content):
            raise lfs_pointer_error(path)
        return content.decode(encoding_of(content), errors="replace")

    def read_object(self, path: Path) -> tuple[dict[str, Any], dict[str, int]]:
        """Return a JSON object, and the line number of each field."""
        if known := self._objects.get(path):
            return known
        with reading(path):
            content = json.loads(text := self.read_text(path))
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
        lines = reversed(list(enumerate(text.split("\n"), start=1)))
        self._objects[path] = content, {name: number for number, line in lines for name in _FIELD_NAME.findall(line)}
        return self._objects[path]

    def find(self, folder: Path, name: str) -> Path | None:
        """Return the file with this name, ignoring case."""
        names = self.listing(folder).files
        found = name if name in names else next((each for each in names if each.lower() == name.lower()), None)
        return folder / found if found else None


class Archive(Files):
    """A tar or zip file, seen as a folder. Members are kept compressed in memory, since tar has no random access."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._packed: dict[Path, bytes] = {}
        self._folders: dict[Path, set[str]] = defaultdict(set)
        self._files: dict[Path, set[str]] = defaultdict(set)
        self._broken: dict[Path, dict[str, str]] = defaultdict(dict)
        self._root, self._held_bytes, links = absolute(path), 0, {}
        with reading(path):
            for name, content in _members(path):
                member = self._member_path(name)
                for child, parent in pairwise(member.parents[: len(member.parts) - len(self._root.parts)]):
                    self._folders[parent].add(child.name)
                if isinstance(content, str):
                    links[member] = self._member_path(content)
                    continue
                if (packed := self._pack(content, path)) != self._packed.get(member, packed):
                    skip(path / member.relative_to(self._root), "a later member of the archive has the same name")
                self._add(member, packed)
        for link, target in links.items():
            if target in self._packed:
                self._add(link, self._packed[target])
            elif target not in self._folders and target not in self._files:  # A folder is read under its own name.
                self._broken[link.parent][link.name] = f"{_BROKEN_LINK} in the archive"

    def open(self, path: Path) -> io.BufferedReader:
        return io.BufferedReader(gzip.GzipFile(fileobj=io.BytesIO(self._packed[absolute(path)])))

    def listing(self, folder: Path) -> Listing:
        folder = absolute(folder)
        folders, files = (list(names.get(folder, ())) for names in (self._folders, self._files))
        return Listing(folders, files, unreadable=self._broken.get(folder, {}))

    def _member_path(self, name: str) -> Path:
        """Some zip programs on Windows write backslashes."""
        return self._root.joinpath(*(part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/.")))

    def _add(self, member: Path, packed: bytes) -> None:
        self._files[member.parent].add(member.name)
        self._packed[member] = packed

    def _pack(self, stream: IO[bytes], archive: Path) -> bytes:
        packed = io.BytesIO()
        with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=1, mtime=0) as writer:
            while chunk := stream.read(1 << 20):
                writer.write(chunk)
                if self._held_bytes + packed.tell() > _MAX_ARCHIVE_BYTES:
                    raise InputError(f"{archive} needs over 1 GB of memory; unpack it first")
        self._held_bytes += packed.tell()
        return packed.getvalue()


def absolute(path: Path) -> Path:
    """Remove `..` but do not resolve links, since a submission's layout is read from the names in its path."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _members(path: Path) -> Iterator[tuple[str, IO[bytes] | str]]:
    """Yield each file's name and content, and each link's name and target."""
    import tarfile  # These are imported late so that plain scoring starts sooner.
    import zipfile

    if path.stat().st_size > _MAX_ARCHIVE_BYTES:
        raise InputError(f"{path} is over 1 GB; unpack it first")
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for item in zipped.infolist():
                if stat.S_ISLNK(item.external_attr >> 16):
                    yield item.filename, _target(item.filename, os.fsdecode(zipped.open(item).read(_MAX_LINK_BYTES)))
                elif not item.filename.endswith(("/", "\\")):
                    yield item.filename, zipped.open(item)
    else:
        with tarfile.open(path) as tar:
            for entry in tar:
                if entry.issym() or entry.islnk():
                    yield entry.name, _target(entry.name, entry.linkname) if entry.issym() else entry.linkname
                elif entry.isfile() and (file := tar.extractfile(entry)):
                    yield entry.name, file


def _target(link: str, text: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(link), text))
