"""COCO's box mAP. Classes are independent, so each rank scores a share of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from faster_coco_eval import COCO, COCOeval_faster
from torch import Tensor

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.retinanet.detections import CLASS, COLUMNS, PER_IMAGE, SCORE
from mlperf_train.host.garbage import without_collection
from mlperf_train.interface.metric import HostMetric
from mlperf_train.parallel.world import World

NO_IMAGE = -1  # The position of a synthetic image, which has no annotations to be compared with.
_PER_IMAGE_AND_CLASS = 100
_ANY_AREA = [0, 1e10]


class MeanAveragePrecision(HostMetric):
    def __init__(self, name: str, backend: Backend, images: int, read_truth: Callable[[], np.ndarray]) -> None:
        """`read_truth` returns the set's `BOX` records, whose "image" is a position in the set."""
        self.name, self._read_truth = name, read_truth
        # Each rank fills the rows of its own images. The first row takes those that pad a batch or are synthetic.
        self._table = torch.zeros(1 + images, PER_IMAGE, COLUMNS, device=backend.device)

    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        positions, detections = outputs
        self._table[positions.where(real, NO_IMAGE) + 1] = detections

    def host_work(self, world: World) -> Callable[[], list[float]]:
        table = world.all_reduce(self._table).cpu().numpy()[1:]
        if not table[..., SCORE].any():  # The warm-up has no detections, and must not read the annotations.
            return list
        return partial(average_precisions, table, self._read_truth(), world.rank, world.size)

    @staticmethod
    def combine(shares: list[list[float]]) -> float:
        precisions = list(chain.from_iterable(shares))
        return math.fsum(precisions) / max(1, len(precisions))


def average_precisions(table: np.ndarray, truth: np.ndarray, share: int = 0, shares: int = 1) -> list[float]:
    """Return the AP of one share of the classes that have an ordinary box. The shares take about equally long."""
    found = np.where(table[..., SCORE] > 0, table[..., CLASS], -1).astype(np.int32).ravel()
    measured = np.unique(truth["label"][~truth["crowd"]])
    sizes, loads, precisions = np.bincount(found + 1, minlength=measured.max() + 2)[1:], np.zeros(shares), []
    with without_collection():
        for label in measured[np.argsort(-sizes[measured], kind="stable")]:
            owner = loads.argmin()
            loads[owner] += 1 + sizes[label]
            if owner == share:
                images, places = np.divmod(np.flatnonzero(found == label), table.shape[1])
                precisions += _average_precision(images, table[images, places], truth[truth["label"] == label])
    return precisions


def _average_precision(images: np.ndarray, detections: np.ndarray, truth: np.ndarray) -> list[float]:
    """Score one class. `detections` is ordered by image, and then by falling score.

    The library's time grows with its images, so the detections in images without this class, which are all false, are
    packed into as few as hold them. Ranks replace the scores, which keeps the order of ties. No value changes by that.
    """
    kept = np.flatnonzero(np.arange(len(images)) - np.searchsorted(images, images) < _PER_IMAGE_AND_CLASS)
    ranked = kept[np.argsort(-detections[kept, SCORE], kind="stable")]
    images, corners = images[ranked], detections[ranked, :CLASS]
    is_false = ~np.isin(images, truth["image"])
    images[is_false] = truth["image"].max() + 1 + np.arange(is_false.sum()) // _PER_IMAGE_AND_CLASS
    boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], 1)
    evaluation = COCOeval_faster(
        _coco(truth["image"], truth["bbox"], "iscrowd", truth["crowd"].astype(int)),
        _coco(images, boxes, "score", np.arange(len(images), 0, -1, dtype=float)),
        "bbox",
        print_function=lambda *_: None,
    )
    evaluation.params.imgIds = (np.union1d(images, truth["image"]) + 1).tolist()
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [_ANY_AREA], ["all"]
    evaluation.params.maxDets = [_PER_IMAGE_AND_CLASS]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])
    return [float(precision.mean())] if precision.min() >= 0 else []  # COCO ignores boxes of negative area.


def _coco(images: np.ndarray, boxes: np.ndarray, field: str, values: np.ndarray) -> Any:
    rows = zip((images + 1).tolist(), boxes.tolist(), values.tolist(), strict=True)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in (np.unique(images) + 1).tolist()],
        "categories": [{"id": 1}],
        "annotations": [
            {"id": number, "image_id": image, "category_id": 1, "bbox": box, "area": box[2] * box[3], field: value}
            for number, (image, box, value) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco
