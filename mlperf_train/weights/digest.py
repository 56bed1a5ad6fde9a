"""A fingerprint of a checkpoint that does not depend on its location or on how it is split into files."""

import hashlib

import torch
from torch import Tensor

from mlperf_train.errors import reading
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.tf_bundle import TensorFlowFile

_WINDOWS, _WINDOW = 8, 8192  # Files are memory-mapped, so only these samples of a large tensor are read.


def weights_digest(checkpoint: Checkpoint) -> str:
    contents: dict[str, bytes] = {}
    for file in checkpoint.files:
        with reading(file.path):
            if isinstance(file, TensorFlowFile):  # Its index has a checksum of each tensor.
                contents[""] = file.path.read_bytes()
            else:
                contents |= zip(file.shapes, map(_digest, file.tensors(list(file.shapes))), strict=True)
    return hashlib.sha256(repr(sorted(contents.items())).encode()).hexdigest()[:16]


def _digest(tensor: Tensor) -> bytes:
    values = tensor.detach().flatten()
    windows = torch.cat([part[:_WINDOW] for part in values.tensor_split(_WINDOWS)])
    return hashlib.sha256(repr(tuple(tensor.shape)).encode() + windows.float().numpy().tobytes()).digest()
