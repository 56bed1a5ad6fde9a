"""Find the ranks of a user's loop: those of torch's process group, or else those of the launcher."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mlperf_train.errors import InputError
from mlperf_train.mllog.ranks import Ranks
from mlperf_train.parallel.launch_variables import innermost_launcher, read_int

if TYPE_CHECKING:
    from mlperf_train.loop.torch_ranks import TorchRanks


class DetectedRanks(Ranks):
    """Every call looks again, since the program may import torch or start its process group at any time."""

    @property
    def rank(self) -> int:
        if (ranks := _torch_ranks()) and ranks.has_group:
            return ranks.rank
        return self.launched_as()[1]

    def wait(self) -> None:
        (_torch_ranks() or Ranks()).wait()

    def of_rank_0(self, value: float) -> float:
        return (_torch_ranks() or Ranks()).of_rank_0(value)

    def devices(self) -> dict[str, Any] | None:
        return None if self.launched_as()[0] else (_torch_ranks() or Ranks()).devices()

    def launched_as(self) -> tuple[str, int]:
        """Return the launcher's variable and its rank, if nothing but that variable ties this process to others."""
        if not ((ranks := _torch_ranks()) and ranks.has_group):
            with suppress(InputError):
                if (launcher := innermost_launcher()) and read_int(launcher.size) != 1:
                    return launcher.rank, read_int(launcher.rank) or 0
        return "", 0


def _torch_ranks() -> "TorchRanks | None":
    """Never be the first to import torch."""
    if not hasattr(sys.modules.get("torch"), "distributed"):
        return None
    from mlperf_train.loop.torch_ranks import TorchRanks

    return TorchRanks()
