"""What a log needs from the processes of a run."""

from typing import Any


class Ranks:
    """This base class is one process that has no device to wait for."""

    @property
    def rank(self) -> int:
        return 0

    def wait(self) -> None:
        """Return once this rank's device has finished its queued work, and every rank has called this."""

    def of_rank_0(self, value: float) -> float:
        """Return the value that rank 0 passes, so that all ranks stop at the same evaluation."""
        return value

    def devices(self) -> dict[str, Any] | None:
        """Return the `name` and the `count` of the devices that all ranks train on, if they are known."""
        return None
