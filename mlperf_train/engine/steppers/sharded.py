"""What the steppers share whose ranks each hold only some of a Llama's weights or optimizer state."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.engine.steppers.base import Stepper


class ShardedStepper(Stepper):
    optimizer: torch.optim.Optimizer
    _benchmark: LlamaBenchmark[Any, Any]
    _rehearsing = False

    @abstractmethod
    def _whole_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, gathered one at a time."""

    @contextmanager
    def discard_updates(self) -> Iterator[None]:
        """At a rate of 0, AdamW leaves every weight as it is, so no copy of them is needed."""
        self._rehearsing = True
        yield
        self._rehearsing = False
        self.optimizer.state.clear()

    def save(self, folder: Path) -> None:
        def in_step() -> Iterator[tuple[str, Tensor]]:
            for named in self._whole_tensors():
                yield named
                self._world.barrier()  # Or the others would queue up collectives that time out while the first writes.

        tensors = in_step()
        try:
            if self._world.rank == 0:
                self._benchmark.write_weights(tensors, folder)
        except OSError:
            deque(tensors, maxlen=0)  # The others go on gathering, and hear of the fault afterwards.
            raise
        deque(tensors, maxlen=0)  # The other ranks only take part in gathering.

    def _set_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0 if self._rehearsing else learning_rate
