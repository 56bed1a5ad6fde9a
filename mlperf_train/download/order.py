"""Work out which files of a source a folder lacks, check that they fit, and fetch them."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from mlperf_train.download.client import shown
from mlperf_train.download.progress import byte_progress
from mlperf_train.download.published import compute_checksums
from mlperf_train.download.remote import open_list
from mlperf_train.download.transfer import Transfer
from mlperf_train.errors import InputError
from mlperf_train.host.cache import STORE
from mlperf_train.host.checksums import stored_md5
from mlperf_train.host.writing import writing
from mlperf_train.interface.sources import Source


@dataclass(frozen=True)
class Order:
    source: Source
    folder: Path
    licence: str
    present: list[str]
    listed: dict[str, str]  # The server's MD5s. It is not asked if every file is present.
    transfers: list[Transfer]

    def derived_bytes(self) -> int:
        if not self.transfers:
            return 0
        sizes = [each.size for each in self.transfers] + [(self.folder / name).stat().st_size for name in self.present]
        return round(self.source.derived_ratio * sum(sizes))

    def needed_bytes(self) -> int:
        return sum(each.bytes_left() for each in self.transfers) + self.derived_bytes()

    def free_bytes(self) -> int:
        return shutil.disk_usage(_nearest(self.folder)).free


def make_order(source: Source, folder: Path, connections: ExitStack) -> Order:
    """Ask the server for checksums and sizes. Nothing is written."""
    assert source.hosted
    licence = source.hosted.licence
    present = [name for name in source.checksums if (folder / name).is_file()]
    if not (missing := [name for name in source.checksums if name not in present]):
        return Order(source, folder, licence, present, {}, [])
    if taken := [folder / name for name in missing if (folder / name).exists() or (folder / name).is_symlink()]:
        raise InputError(f"{taken[0]} is a folder or a broken link, where the download needs a file")
    remote = connections.enter_context(open_list(source.hosted))
    if unlisted := [name for name in source.checksums if name not in remote.checksums]:
        raise InputError(f"the list {source.hosted.name} for {shown(remote.base)} lacks {unlisted[0]}")
    if source.hosted.licence_file in remote.checksums:
        licence += f"; see {shown(remote.url(source.hosted.licence_file))}"
    urls, client = {name: remote.url(name) for name in missing}, remote.client
    listed = {name: remote.checksums[name] or published for name, published in source.checksums.items()}
    transfers = [Transfer(client, url, listed[n], client.size(url), folder, n) for n, url in urls.items()]
    return Order(source, folder, licence, present, listed, transfers)


def require_space(orders: Sequence[Order]) -> None:
    by_disk = defaultdict(list)
    for order in (order for order in orders if order.transfers):
        by_disk[_nearest(order.folder).stat().st_dev].append(order)
    for together in by_disk.values():
        if (needed := sum(order.needed_bytes() for order in together)) > (free := together[0].free_bytes()):
            folders = " and ".join(dict.fromkeys(str(order.folder) for order in together))
            raise InputError(f"the files for {folders} need {decimal(needed)}, and only {decimal(free)} are free")


def carry_out(orders: Sequence[Order]) -> None:
    for order in orders:
        if order.transfers:
            with writing(order.folder):
                (order.folder / STORE).mkdir(parents=True, exist_ok=True)
            _require_intact(order)
        else:
            with suppress(OSError):  # The folder may be read-only. Then the user cache takes the store's place.
                (order.folder / STORE).mkdir(exist_ok=True)
    if transfers := [each for order in orders for each in order.transfers]:
        with byte_progress("downloading", sum(each.size for each in transfers)) as advance:
            for transfer in transfers:
                transfer.run(advance)


def _require_intact(order: Order) -> None:
    """Do not complete a folder that holds another version of the files, or a part of one."""
    compute_checksums([order.folder / name for name in order.present])
    for name in order.present:
        if stored_md5(path := order.folder / name) != order.listed[name]:
            raise InputError(
                f"{path} is not the file of that name in the download, and is never overwritten. "
                f"Delete it if it is damaged or incomplete, or set {order.source.place} to another folder."
            )


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
