import gc
import weakref

import torch

from mlperf_train.parallel import world
from mlperf_train.parallel.placement import RENDEZVOUS_VARIABLE, Placement


def test_a_stepper_is_freed_before_the_collectives_close(monkeypatch):
    """It refers to itself through its CUDA graphs, and NCCL waits for those."""

    class Stepper:
        def __init__(self):
            self.replayer = self

    alive_at_the_end = []
    monkeypatch.setattr(world.os, "environ", {RENDEZVOUS_VARIABLE: "unused"})
    monkeypatch.setattr(world, "_count_cores", lambda *_: 1)
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(world.dist, name, lambda *_, **__: None)
    monkeypatch.setattr(world.dist, "destroy_process_group", lambda: alive_at_the_end.append(bool(stepper())))
    gc.disable()
    try:
        with world.connected(Placement(size=2), "gloo", torch.device("cpu")):
            stepper = weakref.ref(Stepper())
    finally:
        gc.enable()
    assert alive_at_the_end == [False]
