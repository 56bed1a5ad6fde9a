"""Batches of encoded JPEGs, which a loader worker sends when the device does the decoding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mlperf_train.data.images import host_decoder, jpeg
from mlperf_train.data.images.views import View
from mlperf_train.data.loader import Batch, Collate
from mlperf_train.data.split import Sample

_LONGEST_SIDE = 4096  # The device holds a whole batch at full size.
_ALIGNMENT = 64  # Gaudi requires each file's length in bytes to be a multiple of this.
_MARKER_IN_A_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # Excludes escaped bytes, restarts and fill bytes.
_ADOBE_RGB = re.compile(rb"\xff\xee..Adobe.{6}\x00", re.DOTALL)
_COLUMNS = 8  # A file's length, its height and width, and its `Cut`.


@dataclass(frozen=True)
class Packer:
    """Wraps a benchmark's `collate` in a worker. `collate` decodes only the images that the device cannot."""

    collate: Collate
    view: View
    min_window: int

    def __call__(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        table, files, marked = np.zeros((len(samples), _COLUMNS)), bytearray(), list(samples)
        for row, sample in enumerate(samples):
            encoded = sample["image"]
            if not (header := host_decoder.direct_header(encoded, self.view)) or not _suits_device(encoded, header):
                continue
            seed = None if seeds is None else seeds[row]
            cut = self.view.cut(header.height, header.width, sample.get("objects", ()), seed)
            if min(cut.bottom - cut.top, cut.right - cut.left) >= self.min_window:
                file = padded(encoded)
                files += file
                table[row] = len(file), header.height, header.width, *cut
                marked[row] = sample | {"on_device": True}
        origins = "\0".join(sample["origin"] for sample in samples).encode(errors="surrogateescape")
        packed = {"files": np.frombuffer(files, np.uint8), "origins": np.frombuffer(bytearray(origins), np.uint8)}
        tensors = {name: torch.from_numpy(array) for name, array in (packed | {"table": table}).items()}
        return self.collate(marked, seeds) | tensors


class JpegBatch:
    """An unpacked batch from `Packer`. `files`, `sizes` and `cuts` have an entry for each of `device_rows`."""

    def __init__(self, batch: Batch) -> None:
        self.other_fields = dict(batch)
        table, files, self._origins = (self.other_fields.pop(name).numpy() for name in ("table", "files", "origins"))
        self.count, self.host_pixels = len(table), self.other_fields.pop("pixels")
        self.device_rows, self.host_rows = np.flatnonzero(table[:, 0]), np.flatnonzero(table[:, 0] == 0)
        table = table[self.device_rows]
        self.files = np.split(files, table[:, 0].astype(np.int64).cumsum())[:-1]
        self.sizes, self.cuts = table[:, 1:3], table[:, 3:]

    def origins(self) -> list[str]:
        """Return the origin of each of `files`."""
        names = self._origins.tobytes().decode(errors="surrogateescape").split("\0")
        return [names[row] for row in self.device_rows]


def padded(encoded: bytes) -> bytes:
    return encoded + bytes(-len(encoded) % _ALIGNMENT)


def _suits_device(encoded: bytes, header: jpeg.Header) -> bool:
    """Accept a baseline grey or YCbCr JPEG with one complete scan. A device would silently fill in a truncated one."""
    if max(header.height, header.width) > _LONGEST_SIDE or header.sampling not in jpeg.USUAL_SAMPLINGS:
        return False
    component_names = encoded[header.height_at + 5 : header.height_at + 12 : 3]
    if not header.baseline or component_names == b"RGB":
        return False
    if header.components == 3 and _ADOBE_RGB.search(encoded, 0, header.scan_at):
        return False
    after_the_scan = _MARKER_IN_A_SCAN.search(encoded, header.scan_at + 2)
    return after_the_scan is not None and after_the_scan[0] == jpeg.END_OF_IMAGE
