"""The files of a run's checkpoints.

    step_120/checkpoint.json   the format's version, and each rank's receipt: its pieces and its files' checksums
    step_120/rank_0/           that rank's tensors, as torch.distributed.checkpoint writes them, and own.json

Ranks write into a draft without any collective. When all receipts are there, rank 0 renames the draft.
"""

import json
import math
import re
import secrets
import shutil
import warnings
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.serialization  # Otherwise the first checkpoint imports it on the clock.
from torch import Tensor

from mlperf_train.engine.steppers.held import Piece
from mlperf_train.errors import InputError, reading
from mlperf_train.host.durable import sync, write_durably
from mlperf_train.parallel.world import World
from mlperf_train.weights.distcp import ChunkedTensor, ChunkReader, read_metadata

FORMAT = 1
MANIFEST = "checkpoint.json"
_OWN = "own.json"
_NAME = re.compile(r"step_(\d+)(\.\w+\.partial)?", re.ASCII)
_VALUES_AT_ONCE = 1 << 26  # Loading takes little host memory, however large a tensor is.


class Receipt(msgspec.Struct):
    """What one rank has written."""

    weights: list[str]  # Its own.json describes the optimizer's state for these.
    pieces: list[tuple[str, tuple[int, ...]]]  # Each has a name and a corner.
    is_finite: bool
    checksums: dict[str, int]


class Manifest(msgspec.Struct):
    step: int
    time_ms: int
    layout: dict[str, Any]
    model: dict[str, list[float]]
    ranks: list[Receipt]


class _Version(msgspec.Struct):
    format: int


class _Envelope(_Version):
    crc32: int
    content: msgspec.Raw


class Damaged(InputError):
    """An older checkpoint may serve in place of this one."""


def piece_key(name: str, corner: tuple[int, ...]) -> str:
    return f"{name} at {list(corner)}"


def own_key(number: int) -> str:
    return f"own {number}"


def draft_path(folder: Path, step: int, attempt: str) -> Path:
    """The ranks of a killed attempt may still be writing, so each attempt has drafts of its own."""
    return folder / f"step_{step}.{attempt}.partial"


def write_rank(draft: Path, rank: int, tensors: dict[str, Tensor], own: Any, receipt: Receipt) -> None:
    (folder := draft / f"rank_{rank}").mkdir(parents=True)
    warnings.filterwarnings("ignore", "torch.distributed is .*single process")
    try:  # Copying ahead would use a GPU's stream, though the tensors are on the host.
        dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), no_dist=True)
    except dcp.CheckpointException as error:
        raise _cause(error.failures[0][0]) from error
    write_durably(folder / _OWN, json.dumps(own).encode())
    receipt.checksums = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
    write_durably(draft / f"rank_{rank}.json", msgspec.json.encode(receipt))


def read_receipts(draft: Path, ranks: int) -> list[Receipt] | None:
    """Return None until every rank has finished. Listing the folder gets past NFS's cache of missing names."""
    if len(list(draft.glob("rank_*.json"))) < ranks:
        return None
    return [msgspec.json.decode((draft / f"rank_{rank}.json").read_bytes(), type=Receipt) for rank in range(ranks)]


def publish(draft: Path, manifest: Manifest) -> Path:
    content = msgspec.json.encode(manifest)
    write_durably(draft / MANIFEST, msgspec.json.encode(_Envelope(FORMAT, zlib.crc32(content), msgspec.Raw(content))))
    published = draft.rename(draft.with_name(f"step_{manifest.step}"))
    sync(draft.parent)
    return published


def remove_checkpoints(folder: Path, *kept: Path | None, drafts_only: bool = False) -> None:
    """A checkpoint first becomes a draft again, so that a kill cannot leave half of it under its name."""
    for path in list(folder.iterdir()):
        if (name := _NAME.fullmatch(path.name)) and path not in kept and (name[2] or not drafts_only):
            draft = path if name[2] else path.rename(draft_path(folder, int(name[1]), secrets.token_hex(4)))
            shutil.rmtree(draft, ignore_errors=True)


def published_in(folder: Path) -> list[Path]:
    """Return the finished checkpoints, the latest first."""
    names = [name for path in folder.iterdir() if (name := _NAME.fullmatch(path.name)) and not name[2]]
    return [folder / name[0] for name in sorted(names, key=lambda name: -int(name[1]))]


class Saved:
    """A checkpoint that can be read. Its pickles are parsed without importing or calling anything that they name."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, _read_manifest(path / MANIFEST)
        self._tensors: dict[int, dict[str, ChunkedTensor]] = {}
        self._pieces: dict[str, list[tuple[int, tuple[int, ...]]]] = defaultdict(list)
        for rank, receipt in enumerate(self.manifest.ranks):
            for name, corner in receipt.pieces:
                self._pieces[name].append((rank, corner))

    def verify(self, world: World) -> None:
        """Check this rank's share of the files."""
        for rank in range(world.rank, len(self.manifest.ranks), world.size):
            for name, checksum in self.manifest.ranks[rank].checksums.items():
                path = self.path / f"rank_{rank}" / name
                if not path.is_file() or _checksum(path) != checksum:
                    raise Damaged(f"{path} is {'damaged' if path.exists() else 'missing'}")

    def own(self, rank: int) -> dict[str, Any]:
        return json.loads((self.path / f"rank_{rank}" / _OWN).read_bytes())

    def fill_own(self, rank: int, number: int, values: Tensor) -> None:
        if values.numel():
            _fill(self._tensors_of(rank)[own_key(number)], (0,), values)

    def fill(self, piece: Piece) -> None:
        if not piece.values.numel():
            return
        blocks = self._pieces[piece.name]
        # On the same layout, this saves reading the lists of all other ranks.
        same = [(rank, corner) for rank, corner in blocks if corner == piece.corner]
        if same and self._block(piece.name, *same[0]).shape == piece.values.shape:
            blocks = same
        if not blocks:
            raise InputError(f"{self.path} has no {piece.name}")
        stored = [self._block(piece.name, *each) for each in blocks]
        _fill(replace(stored[0], chunks=[each.chunks[0] for each in stored]), piece.corner, piece.values)

    def _block(self, name: str, rank: int, corner: tuple[int, ...]) -> ChunkedTensor:
        stored = self._tensors_of(rank)[piece_key(name, corner)]
        return replace(stored, chunks=[replace(stored.chunks[0], corner=corner)])

    def _tensors_of(self, rank: int) -> dict[str, ChunkedTensor]:
        if rank not in self._tensors:
            self._tensors[rank] = read_metadata(self.path / f"rank_{rank}", ("",))
        return self._tensors[rank]


def latest_checkpoint(folder: Path, world: World) -> Saved | None:
    """Return the latest checkpoint that is whole. All ranks call this, and agree."""
    paths = world.broadcast_from_rank0(lambda: published_in(folder))
    for path in paths:
        saved, damage = None, None
        try:
            with reading(path):
                saved = Saved(path)
                saved.verify(world)
        except Damaged as error:
            damage = str(error)
        if not (damage := next(filter(None, world.gather(damage)), None)):
            return saved
        if path == paths[-1]:
            advice = f"To train from step 0, delete {' and '.join(map(str, paths))}."
            raise InputError(f"{damage}, and there is no older checkpoint. {advice}")
        world.note(f"warning: {damage}, so the run continues from an older checkpoint")
    return None


def _read_manifest(path: Path) -> Manifest:
    try:
        text = path.read_bytes()
        if (version := msgspec.json.decode(text, type=_Version).format) != FORMAT:
            raise InputError(f"{path} has format {version}, and this release reads {FORMAT}: upgrade mlperf-train")
        envelope = msgspec.json.decode(text, type=_Envelope)
        if zlib.crc32(envelope.content) == envelope.crc32:
            return msgspec.json.decode(envelope.content, type=Manifest)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    raise Damaged(f"{path} is damaged")


def _fill(stored: ChunkedTensor, corner: tuple[int, ...], destination: Tensor) -> None:
    reader, rows = ChunkReader(stored), max(1, _VALUES_AT_ONCE // math.prod(destination.shape[1:]))
    for first in range(0, len(destination), rows):
        band = destination[first : first + rows]
        reader.copy((corner[0] + first, *corner[1:]), block := np.empty(band.shape, reader.bits))
        band.copy_(torch.from_numpy(block).view(stored.dtype))


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _cause(error: BaseException) -> BaseException:
    """On a full disk, `torch.save` hides the OSError behind an error of its own."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error
