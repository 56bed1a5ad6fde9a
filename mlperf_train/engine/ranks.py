"""The engine's ranks and device, as its log uses them."""

from mlperf_train.backends.base import Backend
from mlperf_train.mllog.ranks import Ranks
from mlperf_train.parallel.world import World


class EngineRanks(Ranks):
    def __init__(self, backend: Backend, world: World) -> None:
        self._backend, self._world = backend, world

    @property
    def rank(self) -> int:
        return self._world.rank

    def wait(self) -> None:
        self._backend.synchronize()
        self._world.barrier()
