"""Download files that their makers host, of which there may be a million."""

import os
import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import Path

from requests import RequestException
from rich.filesize import decimal

from mlperf_train.download.client import CONNECTIONS, Client
from mlperf_train.download.progress import Advance, byte_progress
from mlperf_train.download.ranges import blocks_of
from mlperf_train.download.remote import mirror
from mlperf_train.errors import InputError
from mlperf_train.host.cache import STORE, locked
from mlperf_train.host.writing import writing
from mlperf_train.interface.sources import Place, Public

_FILES_AT_ONCE, _FILES_QUEUED = 4 * CONNECTIONS, 4096
_SMALL_BYTES = 8 << 20


@dataclass(frozen=True)
class PublicOrder:
    public: Public
    place: Place
    folder: Path

    def present(self) -> list[str]:
        return [name for name in self.public.last_files if (self.folder / name).is_file()]

    def is_complete(self) -> bool:
        return len(self.present()) == len(self.public.last_files)

    def needed_bytes(self) -> int:
        """What an interrupted download has left counts too."""
        if self.is_complete():
            return 0
        files = (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return max(0, self.public.size - sum(file.lstat().st_size for file in files))

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.folder, *self.folder.parents) if path.exists())).free

    def require_space(self) -> None:
        if (needed := self.needed_bytes()) > (free := self.free_bytes()):
            raise InputError(f"the files for {self.folder} need {decimal(needed)}, and only {decimal(free)} are free")

    def carry_out(self) -> None:
        if self.is_complete():
            return
        partials = self.folder / STORE / "partial"
        with writing(self.folder, "Run the command again to resume."):
            partials.mkdir(parents=True, exist_ok=True)
            with (
                locked(partials / "public.lock", f"downloading {self.public.name}"),
                byte_progress("downloading", self.needed_bytes()) as advance,
            ):
                self.public.fill(self.folder, partial(_fetch, partials, advance))


def _fetch(partials: Path, advance: Advance, files: Iterable[tuple[str, Path]]) -> None:
    """A mirror serves https://HOST/PATH as MIRROR/HOST/PATH."""
    host, missing = mirror(), ((url, path) for url, path in files if not path.exists())
    with closing(Client("", "", _FILES_AT_ONCE)) as client, ThreadPool(_FILES_AT_ONCE) as pool:

        def fetch_one(file: tuple[str, Path]) -> None:
            url, path = file
            address = f"{host}/{url.partition('://')[2]}" if host else url
            draft = partials / url.partition("://")[2].replace("/", "-")
            _complete(client, address, draft, advance)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)

        while queued := list(islice(missing, _FILES_QUEUED)):
            for _ in pool.imap_unordered(fetch_one, queued):
                pass


def _complete(client: Client, url: str, draft: Path, advance: Advance) -> None:
    """A small file takes one request. A large or interrupted one is read in ranges, and resumed."""
    with draft.open("ab") as file:
        if not file.tell():
            with client.get(url) as response, suppress(RequestException):
                size = response.headers.get("Content-Length", "")
                if size.isdecimal() and int(size) < _SMALL_BYTES and len(response.content) == int(size):
                    advance(file.write(response.content))
                    return
        with closing(blocks_of(client, url, file.tell(), client.size(url))) as blocks:
            for block in blocks:
                advance(file.write(block))
