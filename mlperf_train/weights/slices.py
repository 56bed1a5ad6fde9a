"""Map a parameter, which may be fused or sharded, to slices of a checkpoint's tensors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from mlperf_train.weights.checkpoint import Part, Shapes


class Slice(NamedTuple):
    name: str
    rows: range
    columns: range | None  # A vector has none.


class ParameterSlices(NamedTuple):
    """The parameter is the concatenation of the slices along their rows."""

    parameter: Tensor
    slices: list[Slice]
    split: bool  # Whether the tensor-parallel ranks hold different slices.
    first_row: int = 0  # If the parameter is a plain tensor that holds only some of the rows, this is its first.

    @property
    def first_held_row(self) -> int:
        return self.first_row + _first_row(self.parameter)

    def parts(self) -> Iterator[Part]:
        """Yield views of the rows that this rank holds. When it is sharded, those are only some of the slices' rows."""
        held, first = torch.atleast_1d(local(self.parameter.detach())), -self.first_held_row
        for name, rows, columns in self.slices:
            start, stop = max(first, 0), min(first + len(rows), len(held))
            if start < stop:
                index = [slice(rows.start + start - first, rows.start + stop - first)]
                index += [slice(columns.start, columns.stop)] if columns else []
                yield Part(name, tuple(index), held[start:stop])
            first += len(rows)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole_shapes(parameters: Iterable[ParameterSlices]) -> Shapes:
    """Return the shapes of the checkpoint's tensors, given the parameters of a model that is not split."""
    slices = (piece for each in parameters for piece in each.slices)
    return {name: (rows.stop, columns.stop) if columns else (rows.stop,) for name, rows, columns in slices}


def trained_tensors(parameters: Iterable[ParameterSlices]) -> Iterator[tuple[str, Tensor]]:
    """Yield the trained parameters under their names in a checkpoint. They must not be sharded."""
    for each in parameters:
        if each.parameter.requires_grad:
            yield from ((part.name, part.destination) for part in each.parts())


def _first_row(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 0
    mesh = parameter.device_mesh  # Its last axis shards the rows, as `torch.chunk` would.
    return mesh.get_local_rank(mesh.ndim - 1) * -(-len(parameter) // mesh.size(mesh.ndim - 1))
