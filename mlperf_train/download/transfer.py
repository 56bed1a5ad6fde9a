"""Download one file. It gets its name only when it is whole and has the listed MD5."""

import os
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from mlperf_train.download.client import Client, shown
from mlperf_train.download.progress import Advance
from mlperf_train.download.ranges import blocks_of
from mlperf_train.errors import InputError
from mlperf_train.host.cache import STORE, locked, write_record
from mlperf_train.host.checksums import checksum_entries, new_md5
from mlperf_train.host.writing import writing

_FLUSH_BYTES = 128 << 20


@dataclass(frozen=True)
class Transfer:
    client: Client
    url: str
    md5: str
    size: int
    folder: Path
    name: str

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def partial(self) -> Path:
        """It is written in order, so its length is all that a later call needs to resume."""
        return self.folder / STORE / "partial" / self.md5

    def bytes_left(self) -> int:
        with suppress(FileNotFoundError):
            return max(0, self.size - self.partial.stat().st_size)
        return 0 if self.path.exists() else self.size

    def run(self, advance: Advance) -> None:
        with writing(self.path, "Run the command again to resume."), self._locked():
            if self.path.exists():  # Another job has fetched it.
                advance(self.size)
                return
            resumed = self.partial.exists()
            found = self._complete(advance)
            if found != self.md5 and resumed:  # A crash of the machine may have damaged the earlier part.
                self.partial.unlink()
                advance(-self.size)
                found = self._complete(advance)
            if found != self.md5:
                self.partial.unlink()
                raise InputError(f"{shown(self.url)} has the MD5 {found}, but its list gives {self.md5}")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.partial.rename(self.path)
            write_record(checksum_entries(self.path), found)

    def _locked(self) -> AbstractContextManager[None]:
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        return locked(self.partial.with_suffix(".lock"), f"downloading {self.path}")

    def _complete(self, advance: Advance) -> str:
        """Append what the partial file lacks, and return the MD5 of all of it."""
        digest = new_md5()
        with self.partial.open("a+b") as file:
            file.seek(0)
            while block := file.read(1 << 20):
                digest.update(block)
                advance(len(block))
            blocks = blocks_of(self.client, self.url, file.tell(), self.size)
            with closing(blocks), closing(_written(blocks, file)) as written:
                for block in written:
                    digest.update(block)
                    advance(len(block))
        return digest.hexdigest()


def _written(blocks: Iterable[bytes], file: BinaryIO) -> Generator[bytes, None, None]:
    """Yield each block while a thread writes it, since MD5 takes a whole core. At the end, all are on the disk."""
    with ThreadPoolExecutor(2) as threads:
        flushing, flushed = threads.submit(os.fsync, file), file.tell()
        for block in blocks:
            write = threads.submit(file.write, block)
            yield block
            write.result()
            if file.tell() - flushed > _FLUSH_BYTES and flushing.done():  # This shortens the wait at the end.
                flushing.result()
                flushing, flushed = threads.submit(os.fsync, file), file.tell()
        flushing.result()
    file.flush()
    os.fsync(file)
