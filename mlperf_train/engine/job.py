"""The objects that all runs of one command share."""

from dataclasses import dataclass, field

import numpy as np
import torch

from mlperf_train.backends.base import Backend
from mlperf_train.data.verify import Fingerprint
from mlperf_train.engine.run_spec import RunSpec
from mlperf_train.interface.benchmark import Benchmark
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.world import World


@dataclass(frozen=True)
class Job:
    benchmark: Benchmark
    spec: RunSpec
    fingerprint: Fingerprint
    config_filename: str
    backend: Backend
    world: World
    mesh: Mesh = field(default_factory=Mesh)

    def position(self, step: int) -> dict[str, float]:
        """Return both measures of progress, because rulesets differ in which one they require."""
        samples = step * self.benchmark.batching.global_size
        return {"epoch_num": self.benchmark.epoch_num(step), "samples_count": samples}

    def all_gather(self, own: float) -> list[float]:
        """Gather by one small all-reduce on the devices. `World.gather` would cost time on a thousand ranks."""
        if self.world.size == 1:
            return [own]
        slots = np.zeros(self.world.size, np.float32)
        slots[self.world.rank] = own
        return self.world.all_reduce(self.backend.upload({"slots": torch.from_numpy(slots)})["slots"]).tolist()


def derived_seed(seed: int, *stream: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(0, *stream)).generate_state(1)[0])
