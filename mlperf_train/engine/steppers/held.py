"""How a stepper declares what it trains, so that a checkpoint can be loaded on any number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlperf_train.interface.splittable import Stage
from mlperf_train.parallel.model_shard import Axis
from mlperf_train.weights.slices import ParameterSlices

_NO_COPIES = Axis()


class Piece(NamedTuple):
    """A view of one block of the whole tensor `name`. `corner` is the block's first index along each axis."""

    name: str
    corner: tuple[int, ...]
    values: Tensor


@dataclass(frozen=True)
class Held:
    """A tensor that training changes, as one rank holds it. If an optimizer has state for it, that is saved too.

    Names do not depend on the layout. Two ranks' pieces either do not overlap, or the ranks are each other's `copies`.
    """

    name: str
    tensor: Tensor
    pieces: Callable[[Tensor], Iterator[Piece]]  # It cuts a plain tensor that has the shape of this rank's shard.
    copies: Axis  # The ranks that hold the same values. Only one of them writes.


def whole(name: str, tensor: Tensor, copies: Axis = _NO_COPIES) -> Held:
    return rows_of(name, tensor, 0, copies=copies)


def rows_of(
    name: str,
    tensor: Tensor,
    first_row: int,
    count: int | None = None,
    copies: Axis = _NO_COPIES,
    first_column: int = 0,
) -> Held:
    """Declare `tensor` as the rows of a larger one from `first_row` on. Rows after the first `count` are padding."""

    def pieces(shard: Tensor) -> Iterator[Piece]:
        rows = torch.atleast_1d(shard)[:count]
        yield Piece(name, _corner([first_row, first_column], rows), rows)

    return Held(name, tensor, pieces, copies)


def sliced(held: ParameterSlices, copies: Axis) -> Held:
    def pieces(shard: Tensor) -> Iterator[Piece]:
        for part in held._replace(parameter=shard, first_row=held.first_held_row).parts():
            yield Piece(part.name, _corner([each.start for each in part.where], part.destination), part.destination)

    return Held(held.slices[0].name, held.parameter, pieces, copies)


def replicated(model: nn.Module, copies: Axis) -> list[Held]:
    """Declare the trained weights of a model that is not sharded."""
    if isinstance(model, Stage):  # These are the names that the sharded steppers use.
        return [sliced(each, copies) for each in model.parameter_slices() if each.parameter.requires_grad]
    return [whole(name, each, copies) for name, each in model.named_parameters() if each.requires_grad]


def _corner(firsts: list[int], block: Tensor) -> tuple[int, ...]:
    return (*firsts, *[0] * block.ndim)[: block.ndim]
