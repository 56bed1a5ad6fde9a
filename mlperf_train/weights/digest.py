"""A fingerprint of a checkpoint that does not depend on its location or on how it is split into files."""

import hashlib
import math
from itertools import pairwise

import torch
from torch import Tensor

from mlperf_train.errors import reading
from mlperf_train.weights.checkpoint import Checkpoint, Sliceable
from mlperf_train.weights.tf_bundle import TensorFlowFile

_WINDOWS, _WINDOW = 8, 8192  # Files are memory-mapped, so only these samples of a large tensor are read.


def weights_digest(checkpoint: Checkpoint) -> str:
    contents: dict[str, bytes] = {}
    for file in checkpoint.files:
        with reading(file.path):
            if isinstance(file, TensorFlowFile):  # Its index has a checksum of each tensor.
                contents[""] = file.path.read_bytes()
            else:
                contents |= zip(file.shapes, map(_digest, file.sliceables(list(file.shapes))), strict=True)
    return hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()[:16]


def _digest(tensor: Sliceable) -> bytes:
    size, longer = divmod(math.prod(tensor.shape), _WINDOWS)
    starts = [part * size + min(part, longer) for part in range(_WINDOWS + 1)]
    windows = torch.cat([_flat(tensor, start, min(start + _WINDOW, stop)) for start, stop in pairwise(starts)])
    return hashlib.sha256(repr(tuple(tensor.shape)).encode() + windows.float().numpy().tobytes()).digest()


def _flat(tensor: Sliceable, start: int, stop: int) -> Tensor:
    """Return a range of the flattened tensor, reading only the rows that hold it."""
    width = math.prod(tensor.shape[1:]) or 1
    rows = tensor[(slice(start // width, -(-stop // width)),) if tensor.shape else ()]
    skipped = start // width * width if tensor.shape else 0
    return rows.detach().flatten()[start - skipped : stop - skipped]
