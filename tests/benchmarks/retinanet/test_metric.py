"""Compare mAP with pycocotools'."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mlperf_train.backends.select import open_backend
from mlperf_train.benchmarks.retinanet.metric import average_precisions
from mlperf_train.benchmarks.retinanet.shard import truth_of
from mlperf_train.engine.warm_up import warm_up
from mlperf_train.parallel.placement import Placement
from mlperf_train.parallel.world import World
from tests.support.coco import CATEGORIES, write_json, write_pictures
from tests.support.helpers import make_benchmark, make_stepper, read_all

IMAGES = 23


@pytest.fixture(scope="module")
def scored(tiny, tmp_path_factory):
    """Return a benchmark, detections with many tied scores, and their mAP by pycocotools."""
    root, rng = tmp_path_factory.mktemp("scored"), np.random.default_rng(0)
    categories = [*CATEGORIES, {"id": 50, "name": "never found"}, {"id": 51, "name": "only a crowd"}]
    write_json(root / "train.json", write_pictures(root / "train", 4) | {"categories": categories})
    coco = write_pictures(root / "val", IMAGES, seed=1) | {"categories": categories}
    boxes = coco["annotations"]
    boxes[0]["bbox"][2] += 60  # It leaves its image.
    boxes[1]["category_id"], boxes[4]["category_id"] = 50, 51
    coco["images"].reverse()
    write_json(root / "val.json", coco)
    table, results = np.zeros((IMAGES, 300, 6), np.float32), []
    for image in range(IMAGES):
        own = [box["bbox"] for box in boxes if box["image_id"] == 100 + image] + [[5, 5, 20, 20]]
        count = 280 if image % 4 == 1 else 9  # The first gives more than 100 of a class.
        found = np.abs(rng.choice(own, count) + rng.integers(-2, 3, (count, 4)))
        labels, scores = rng.choice([0, 0, 0, 1, 2, 4], count), np.sort(rng.integers(1, 9, count) / 8)[::-1]
        table[image, :count] = np.column_stack([found[:, :2], found[:, :2] + found[:, 2:], labels, scores])
        for box, label, score in zip(found.tolist(), labels, scores, strict=True):
            results.append({"image_id": 100 + image, "category_id": categories[label]["id"], "bbox": box})
            results[-1]["score"] = score
    truth = COCO()
    truth.dataset = copy.deepcopy(coco) | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.01 < evaluation.stats[0] < 0.9
    return make_benchmark("retinanet", tiny["retinanet"] | {"DATADIR": root}), table, evaluation.stats[0]


@pytest.mark.parametrize("shares", [1, 3, 7])
def test_shares_of_the_classes_add_up_to_pycocotools_value(scored, shares):
    benchmark, table, expected = scored
    truth = truth_of(benchmark.inputs.evaluation)
    found = [value for share in range(shares) for value in average_precisions(table, truth, share, shares)]
    assert len(found) == 4 and np.mean(found) == pytest.approx(expected, abs=1e-12)


def test_two_ranks_score_the_whole_set_and_ignore_padding(scored):
    benchmark, table, expected = scored
    positions = benchmark.collate(read_all(benchmark.inputs.evaluation), None)["positions"]
    metrics = [benchmark.build_metric(open_backend(benchmark.settings, Placement())) for _ in range(2)]
    for metric, rows in zip(metrics, (torch.arange(12), torch.arange(12, 24)), strict=True):
        metric.update((positions[rows % IMAGES], torch.from_numpy(table)[rows % IMAGES]), rows < IMAGES)
    whole, gathered = sum(metric._table for metric in metrics), []
    for rank, metric in enumerate(metrics):
        gather = {"gather": lambda own: gathered.append(own) or gathered}
        found = metric.compute(SimpleNamespace(rank=rank, size=2, all_reduce=lambda _: whole, **gather))
    assert found["mAP"] == pytest.approx(expected, abs=1e-12)


def test_the_warm_up_reads_no_box_and_no_detection_scores_zero(scored, monkeypatch):
    benchmark = scored[0]
    stepper, backend = make_stepper(benchmark), open_backend(benchmark.settings, Placement())
    stepper.model.head["classification_head"].cls_logits.bias.detach().zero_()  # It detects something everywhere.
    monkeypatch.setattr("mlperf_train.benchmarks.retinanet.annotations.Annotations.mapped", None)
    warm_up(benchmark, stepper, backend)
    assert benchmark.build_metric(backend).compute(World()) == {"mAP": 0}
