"""The base class of steppers in which a rank holds only a shard of the weights or of the optimizer's state."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mlperf_train.engine.steppers.base import Stepper
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.weights.slices import ParameterSlices


class ShardedStepper(Stepper):
    _benchmark: Splittable[Any, Any]
    stages: list[Stage]

    def save(self, folder: Path) -> None:
        def in_lockstep() -> Iterator[tuple[str, Tensor]]:
            for named in self.whole_tensors():
                yield named
                self._world.barrier()  # Collectives that were queued ahead would time out while rank 0 writes.
            yield from self._untrained().items()

        tensors = in_lockstep()
        try:
            if self._world.rank == 0:
                self._benchmark.write_weights(tensors, folder)
        except OSError:
            deque(tensors, maxlen=0)  # The other ranks keep gathering, and learn of the error afterwards.
            raise
        deque(tensors, maxlen=0)  # The other ranks only take part in gathering.

    def models(self) -> list[nn.Module]:
        return [*self.stages]

    def _untrained(self) -> dict[str, Tensor]:
        return {name: tensor for stage in self.stages for name, tensor in stage.untrained_tensors().items()}

    def _changed_by_warm_up(self) -> list[Tensor]:
        return list(self._untrained().values())

    def _build_optimizer(self, held: Iterable[ParameterSlices]) -> None:
        self._trained = [each for each in held if each.parameter.requires_grad]
        parameters: list[Any] = [each.parameter for each in self._trained]
        self.optimizer = self._backend.fuse_optimizer(self._benchmark.build_optimizer(parameters))
