"""Whole runs: the mini, a control that must not learn, and mAP on real ranks."""

import json
import random

import pytest

from mlperf_train.benchmarks.retinanet import detections
from mlperf_train.benchmarks.retinanet.mini import write_mini
from tests.support.coco import write_json
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow
ONE_RUN = {"SEED": 1, "DEVICE": "cpu", "NEXP": 1}


def qualities(result):
    return [record.value for record in result.log().all("eval_accuracy")]


def test_the_mini_reaches_its_target_and_does_not_with_shuffled_classes(train, tmp_path):
    """The control can still learn where digits are. It gets the epochs that the mini needs for half its target."""
    result = train("retinanet/mini", ONE_RUN)
    assert (result.status, result.log().value("submission_benchmark")) == (0, "retinanet_mini"), result.err
    assert len(qualities(result)) >= 3
    (folder := tmp_path / "shuffled").mkdir()
    write_mini(folder)
    coco, rng = json.loads((folder / "train.json").read_text()), random.Random(0)
    for box in coco["annotations"]:
        box["category_id"] = rng.randint(1, 10)
    write_json(folder / "train.json", coco)
    epochs = next(epoch for epoch, quality in enumerate(qualities(result), 1) if quality > 0.3)
    control = train("retinanet/mini", ONE_RUN | {"DATADIR": folder, "NUMEPOCHS": epochs})
    assert control.status == 1 and max(qualities(control)) < 0.2


def keep_every_score():
    detections._MIN_SCORE = 0


def test_two_ranks_give_the_map_of_one(tiny, train, tmp_path, monkeypatch):
    monkeypatch.setattr(detections, "_MIN_SCORE", 0)  # After four steps, no score reaches the real limit.
    one = train("retinanet", tiny["retinanet"] | {"GRADIENT_STEPS": 2})
    two = run_ranks(2, "retinanet", tiny["retinanet"] | {"BATCHSIZE": 4}, tmp_path / "two", before=keep_every_score)
    assert min(qualities(one)) > 0 and two.curve() == pytest.approx(one.curve(), rel=1e-3), two.err
