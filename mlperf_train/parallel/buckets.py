"""Pack several tensors into one matrix that can be sharded by rows, so that they need one collective together."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mlperf_train.parallel.model_shard import Axis
from mlperf_train.parallel.row_shards import shard_rows

_COLUMNS = 1024


class Bucket:
    """Each tensor starts a new row, and zeros fill the gaps."""

    def __init__(self, tensors: Sequence[Tensor], axis: Axis) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._rows = [-(-tensor.numel() // _COLUMNS) for tensor in tensors]
        own = shard_rows(sum(self._rows), axis)
        self._rows[-1] += own * axis.size - sum(self._rows)
        self.own_rows = slice(axis.index * own, (axis.index + 1) * own)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        gaps = [rows * _COLUMNS - tensor.numel() for rows, tensor in zip(self._rows, tensors, strict=True)]
        zeros = tensors[0].new_zeros(max(gaps))
        parts = [part for tensor, gap in zip(tensors, gaps, strict=True) for part in (tensor.flatten(), zeros[:gap])]
        return torch.cat([part for part in parts if len(part)]).view(-1, _COLUMNS)

    def views(self, packed: Tensor) -> list[Tensor]:
        firsts = accumulate(self._rows[:-1], initial=0)
        pairs = zip(firsts, self._shapes, strict=True)
        return [packed[first:].flatten()[: shape.numel()].view(shape) for first, shape in pairs]

    def owners(self) -> Tensor:
        """Return, for each of this rank's rows, the index of the tensor that it belongs to."""
        return torch.tensor([index for index, rows in enumerate(self._rows) for _ in range(rows)][self.own_rows])
