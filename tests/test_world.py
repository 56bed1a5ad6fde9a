import gc
import os
import weakref

import pytest
import torch

from mlperf_train.parallel import world
from mlperf_train.parallel.placement import Placement


@pytest.fixture
def connected(monkeypatch):
    monkeypatch.setattr(world, "_join", lambda *_: None)
    monkeypatch.setattr(world.dist, "destroy_process_group", lambda: None)
    return world.connected(Placement(size=2), "gloo", torch.device("cpu"))


def test_a_stepper_is_freed_before_the_collectives_close(connected, monkeypatch):
    """It refers to itself through its CUDA graphs, and NCCL waits for those."""

    class Stepper:
        def __init__(self):
            self.replayer = self

    alive_at_the_end = []
    monkeypatch.setattr(world.dist, "destroy_process_group", lambda: alive_at_the_end.append(bool(stepper())))
    gc.disable()
    try:
        with connected:
            stepper = weakref.ref(Stepper())
    finally:
        gc.enable()
    assert alive_at_the_end == [False]


def test_a_librarys_output_stays_out_of_the_results(connected, capfd):
    with connected:
        os.write(1, b"connected to 1 peer\n")
        print("a row")
    os.write(1, b"the score\n")
    assert capfd.readouterr() == ("a row\nthe score\n", "connected to 1 peer\n")
