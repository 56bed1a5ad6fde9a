"""The interface through which something follows a run: its progress bar, TensorBoard, or the profiler."""

from contextlib import AbstractContextManager
from typing import Any


class Observer(AbstractContextManager["Observer"]):
    """It is entered before the clock starts. All values are already on the host, so no call waits for the device."""

    def __exit__(self, *error: Any) -> None:
        pass

    def queueing(self, step: int) -> None:
        """The engine is about to fetch and queue this step, counted from 0."""

    def trained(self, step: int, loss: float, learning_rate: float, samples_per_second: float) -> None:
        """`step` steps are finished. The rate is the mean since the last evaluation."""

    def evaluated(self, step: int, quality: float) -> None:
        pass
