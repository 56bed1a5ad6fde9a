"""Tables of rows that are too large for one rank. Each rank reads and holds a share, and sends rows on request.

Blocks of rows go to the ranks in turn, whatever they contain, so that any set of rows is spread evenly.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mlperf_train.data.loader import Batch
from mlperf_train.errors import InputError, reading
from mlperf_train.parallel.world import World

_MAX_BLOCK_BITS, _BLOCKS_FOR_EACH_RANK = 14, 64
_THREADS, _PIECE_BYTES, _HUGE_PAGE_BYTES = 8, 2**24, 2**21


@dataclass(frozen=True)
class RowFiles:
    """One table. Each file but the last has `per_file` rows, which is a power of 2."""

    paths: list[Path]
    count: int
    per_file: int


class RowOwners:
    """Knows which rank holds each row, and where. It opens no file."""

    def __init__(self, tables: Sequence[RowFiles], ranks: int) -> None:
        self.ranks, self._tables = ranks, tables
        fitting = (max(1, min(each.per_file, each.count // (ranks * _BLOCKS_FOR_EACH_RANK))) for each in tables)
        self._bits = [min(_MAX_BLOCK_BITS, rows.bit_length() - 1) for rows in fitting]
        shares = (-(-each.count // (ranks << bits)) << bits for each, bits in zip(tables, self._bits, strict=True))
        *self._starts, self.share = accumulate(shares, initial=0)

    def blocks(self, rank: int) -> Iterator[tuple[Path, int, int, int]]:
        """Yield the file of each of a rank's blocks, its first row there, its first row in the share, and its rows."""
        for table, bits, start in zip(self._tables, self._bits, self._starts, strict=True):
            for turn, first in enumerate(range(rank << bits, table.count, self.ranks << bits)):
                number, within = divmod(first, table.per_file)
                yield table.paths[number], within, start + (turn << bits), min(1 << bits, table.count - first)

    def route(self, wanted: Sequence[np.ndarray], granule: int) -> dict[str, np.ndarray]:
        """Return the fields that `ShardedRows.fetch` needs for some int32 rows of each table. Any row will do for -1.

        "requests" is [ranks, a multiple of `granule`], and "places" holds position x ranks + rank for each wanted row.
        """
        if self.ranks == 1:
            rows = [np.maximum(ids, 0) + start for ids, start in zip(wanted, self._starts, strict=True)]
            return {"requests": np.concatenate(rows)[None]}
        owners, rows = [], []
        for ids, bits, start in zip(wanted, self._bits, self._starts, strict=True):
            turns = (blocks := ids >> bits) // self.ranks
            owners.append(np.where(ids < 0, self.ranks, blocks - turns * self.ranks).astype(np.uint16))
            rows.append(start + (turns << bits) + (ids & (1 << bits) - 1))
        owner, row = np.concatenate(owners), np.concatenate(rows)
        order, counts = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=self.ranks)[: self.ranks]
        requests = np.zeros((self.ranks, -(-max(1, counts.max()) // granule) * granule), np.int32)
        places = np.zeros(len(row), np.int32)
        for rank, own in enumerate(np.split(order, counts.cumsum())[:-1]):
            requests[rank, : len(own)] = row[own]
            places[own] = np.arange(rank, len(own) * self.ranks, self.ranks, dtype=np.int32)
        return {"requests": requests, "places": places}


class HostAccess(Protocol):
    """How a device reads the host's memory. Every back end has these methods."""

    def map_host_memory(self, stored: Tensor) -> AbstractContextManager[Tensor]: ...

    def take_mapped_rows(self, mapped: Tensor, indices: Tensor) -> Tensor: ...


class ShardedRows:
    """This rank's share. Every rank must make the same calls in the same order."""

    def __init__(
        self, owners: RowOwners, row_bytes: int, world: World, device: torch.device, on_host: HostAccess | None
    ) -> None:
        """With `on_host`, the rows stay on the host, and the device reads them there if it can."""
        self._owners, self._row_bytes, self._world, self._device = owners, row_bytes, world, device
        self._on_host, self._resources, self.loaded = on_host, ExitStack(), False
        if on_host or device.type == "cpu":
            self._stored = self._readable = _host_rows(owners.share, row_bytes)
            if on_host:
                self._readable = self._resources.enter_context(on_host.map_host_memory(self._stored))
        else:
            self._stored = self._readable = torch.zeros(owners.share, row_bytes, dtype=torch.uint8, device=device)
        self._check()

    def _check(self) -> None:
        """Ask each rank for a marked row. This tests the mapping and both all-to-alls before a run relies on them."""
        ranks, last = self._world.size, self._owners.share - 1
        marks = torch.arange(ranks, dtype=torch.int32)
        self._stored[last] = 1 + self._world.rank % 255
        found = self.fetch({"requests": torch.full((ranks, 1), last, dtype=torch.int32), "places": marks}, 1).cpu()
        if not (found == 1 + marks[:, None] % 255).all():
            raise InputError(f"rank {self._world.rank} fetches wrong rows from the ranks' memory in a first test")
        self._stored[last] = 0

    def load(self) -> None:
        def load_block(block: tuple[Path, int, int, int]) -> None:
            path, within, first, count = block
            rows = self._stored[first : first + count]
            on_host = rows if rows.is_cpu else torch.empty(rows.shape, dtype=torch.uint8)
            _read(path, within * self._row_bytes, on_host.numpy().reshape(-1), keep=False)
            if not rows.is_cpu:
                rows.copy_(on_host)

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(load_block, self._owners.blocks(self._world.rank)))
        self.loaded = True

    def fetch(self, routed: Batch, width: int) -> Tensor:
        """Return the bytes of the routed rows, on the device. `width` is that of the widest requests of any rank."""
        ranks, readable = self._world.size, self._readable
        requests = routed["requests"].to(readable.device, non_blocking=True)
        if ranks > 1:
            group = self._world.host_group if readable.is_cpu else None
            requests = _all_to_all(F.pad(requests, (0, width - requests.shape[1])), group)
        asked = requests.view(-1)
        rows = self._on_host.take_mapped_rows(readable, asked) if self._on_host else readable.index_select(0, asked)
        rows = rows.to(self._device, non_blocking=True)
        if ranks == 1:
            return rows
        places = routed["places"].to(self._device, non_blocking=True)
        rows = _all_to_all(rows, None)  # This frees the sent rows before the result is allocated.
        return rows.index_select(0, places % ranks * width + places // ranks)

    def close(self) -> None:
        self._resources.close()


def _all_to_all(sent: Tensor, group: Any) -> Tensor:
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return received


def _host_rows(count: int, row_bytes: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, count * row_bytes, mmap.MAP_PRIVATE)
    except OSError as error:
        size = f"{count * row_bytes / 2**30:,.1f} GiB"
        raise InputError(f"cannot allocate {size} of host memory for this rank's share of the data") from error
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):  # A fork would copy pinned pages.
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8).view(count, row_bytes)


def read_into_page_cache(files: Sequence[Path], world: World) -> None:
    """Read files in order, which is much faster than by random page faults. A node's ranks share the work."""
    sizes, placement = {path: path.stat().st_size for path in files}, world.placement
    pieces = [(path, start) for path, size in sizes.items() for start in range(0, size, _PIECE_BYTES)]

    def read_piece(piece: tuple[Path, int]) -> None:
        path, start = piece
        length = min(_PIECE_BYTES, sizes[path] - start)
        _fault_in_huge_pages(path, start, length)
        _read(path, start, np.empty(length, np.uint8), keep=True)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(read_piece, pieces[placement.local_rank :: placement.local_size]))


def _fault_in_huge_pages(path: Path, offset: int, length: int) -> None:
    """Random reads of a mapped file are faster in huge pages, which short reads do not put into the page cache.

    Not every kernel and file system has them, so the caller must still read the range, and report its errors.
    """
    with suppress(AttributeError, OSError, ValueError), path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset)
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8).take(range(0, length, _HUGE_PAGE_BYTES))  # `take` lets other threads run.


def _read(path: Path, offset: int, out: np.ndarray, keep: bool) -> None:
    """Without `keep`, the kernel neither reads ahead into other ranks' rows nor keeps a second copy of these."""
    advises = not keep and hasattr(os, "posix_fadvise")
    with reading(path), path.open("rb", buffering=0) as file:
        if advises:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.seek(offset)
        rest = out.data
        while rest:
            if not (count := file.readinto(rest)):
                raise InputError(f"{path} has become shorter since the command began")
            rest = rest[count:]
        if advises:
            os.posix_fadvise(file.fileno(), offset, len(out), os.POSIX_FADV_DONTNEED)
