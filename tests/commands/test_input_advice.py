"""The advice that an input-bound run prints."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mlperf_train.commands.input_advice import input_advice
from mlperf_train.engine.data_wait import DataWait
from tests.support.helpers import make_benchmark


@pytest.mark.parametrize(
    ("seconds", "fraction", "official", "advised"),
    [(20, 0.3, False, False), (600, 0.06, False, True), (6000, 0.04, False, False), (6, 0.3, True, True)],
)
def test_advice_needs_a_saving_that_matters(seconds, fraction, official, advised):
    wait = DataWait("node", cores=12, workers=2, training_seconds=seconds, fraction=fraction, first_fraction=0)
    assert bool(input_advice([wait], [], None, False, "", official)) == advised


@pytest.mark.parametrize(
    ("family", "changes", "workers", "device", "advised"),
    [
        ("resnet", {}, 0, "cuda", {"NUM_WORKERS=11", "DECODER=device"}),
        ("resnet", {}, 11, "cuda", {"more cores", "DECODER=device"}),
        ("resnet", {"DECODER": "device"}, 2, "cuda", {"NUM_WORKERS=11", "DECODER=host"}),
        ("bridgetower", {}, 11, "cpu", {"more cores", "MLPERF_TRAIN_CACHE"}),
        ("resnet", {}, 2, "cpu", {"NUM_WORKERS=11"}),
        ("bert", {}, 16, "cuda", {"more cores"}),
    ],
)
def test_the_advice_follows_the_settings_and_cores(tiny, family, changes, workers, device, advised):
    backend = SimpleNamespace(name=device, open_decoder=lambda *_: None)
    stage = make_benchmark(family, tiny[family] | changes).open_device_stage(backend, 2, training=True)
    wait = DataWait("node", cores=12, workers=workers, training_seconds=600, fraction=0.3, first_fraction=0.01)
    advice = input_advice([wait], stage.advice(), None, family == "bridgetower", "", official=False)
    remedies = ("NUM_WORKERS=11", "DECODER=device", "DECODER=host", "more cores", "MLPERF_TRAIN_CACHE")
    assert {words for words in remedies if words in advice} == advised
    only_at_the_start = replace(wait, first_fraction=0.29)
    assert input_advice([only_at_the_start], stage.advice(), None, False, "", official=False) is None
