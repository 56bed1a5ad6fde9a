"""The part of an input pipeline that runs on the device, between the loader and the stepper."""

from collections.abc import Iterator
from typing import Any

from mlperf_train.data.loader import Batch, Collate
from mlperf_train.parallel.world import World


class DeviceStage:
    """This base class passes batches through unchanged."""

    useful_workers: int | None = None  # A stage that takes work from the loader may need fewer workers.
    has_collectives = False  # If true, all ranks must process the same number of batches.

    def wrap_collate(self, collate: Collate) -> Collate:
        """Return the function that the loader's workers run in place of the benchmark's `collate`."""
        return collate

    def warm_up(self) -> None:
        """Compile and allocate before the clock starts, without reading a sample."""

    def connect(self, world: World) -> None:
        """Allocate what the ranks share and warm up collectives. This is before the clock, after the workers' fork."""

    def start(self) -> None:
        """Load what stays in memory during the run. This is on the clock, and comes before the first batch."""

    def process(self, steps: Iterator[list[Batch]], ahead: int) -> Iterator[list[Batch]]:
        """Finish each step's micro-batches, with up to `ahead` more in progress."""
        return steps

    def log_values(self) -> dict[str, Any]:
        """Return fields for the log's `data_loader` record."""
        return {}

    def counts(self) -> dict[str, int]:
        """Return this rank's counters. The engine logs the sum of each over all ranks, under its key."""
        return {}

    def summary(self, totals: dict[str, int]) -> str | None:
        """Describe those sums to the user, if they matter."""
        return None

    def advice(self) -> list[str]:
        """Suggest settings to try if the run was input-bound."""
        return []

    def close(self) -> None:
        """Release what the stage holds on the device."""
