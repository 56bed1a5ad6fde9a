"""A part of a model that the ranks divide among themselves, such as large embedding tables."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mlperf_train.parallel.world import World


class LocalModule(nn.Module, ABC):
    """It updates its own weights. They are neither parameters nor buffers, so nothing copies or all-reduces them.

    Every rank calls every method, and the forward pass too.
    """

    @abstractmethod
    def place(self, world: World) -> None:
        """Allocate this rank's part, with starting weights that do not depend on the number of ranks."""

    @abstractmethod
    def update(self, scale: float, rate: Tensor, options: Mapping[str, Any]) -> None:
        """Take an optimizer step for the backward passes since the last one, whose gradients it multiplies by `scale`.

        `options` are those of the model's optimizer. A rate of 0 must leave the weights as they are.
        """

    @abstractmethod
    def reset_optimizer(self) -> None:
        """Do so in place, since a CUDA graph may hold the addresses."""

    @abstractmethod
    def shards(self) -> dict[str, Tensor]:
        """Return this rank's weights and optimizer state, which a checkpoint saves and loads in place."""

    @abstractmethod
    def blocks(self, shard: Tensor) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
        """Cut one of `shards` into views. Yield each with its whole tensor's name, and its first index on each axis."""

    @abstractmethod
    def whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the gathered weights. This is only for the small models that check a machine."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Only rank 0 writes, so that the ranks need not share a file system."""
