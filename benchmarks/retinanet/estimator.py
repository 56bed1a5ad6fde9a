"""RetinaNet's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mlperf_train.benchmarks.retinanet import mini, weights
from mlperf_train.benchmarks.retinanet.anchors import PER_CELL
from mlperf_train.benchmarks.retinanet.annotations import convert_into
from mlperf_train.benchmarks.retinanet.benchmark import RetinaNetBenchmark, RetinaNetInputs
from mlperf_train.benchmarks.retinanet.data import find_splits, shards_of
from mlperf_train.benchmarks.retinanet.detections import COLUMNS, PER_IMAGE
from mlperf_train.benchmarks.retinanet.model import RetinaNet
from mlperf_train.benchmarks.retinanet.open_images import CLASSES
from mlperf_train.benchmarks.retinanet.settings import RetinaNetSettings
from mlperf_train.benchmarks.retinanet.shape import STAGES, RetinaNetShape
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Split
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout

_MOST_BOXES = 768  # An allowance for the fullest image of Open Images, where the data is not at hand.
_UNFUSED_LOSS = 6  # Uncompiled, the focal loss holds about this many fp32 tensors of the logits' size.


class RetinaNetEstimator(Estimator[RetinaNetBenchmark]):
    small_model = SmallModel(
        {
            "RESNEXT_DEPTH": 14,
            "RESNEXT_GROUPS": 4,
            "RESNEXT_STEM": 16,
            "PYRAMID_WIDTH": 32,
            "IMAGE_SIZE": 128,
            "BATCHSIZE": 2,
        },
        {"classes": [""] * 16, "most_boxes": 40},
        {"fp32": 0.02, "bfloat16": 0.3},  # Rounding changes which ReLUs are active, and the signs of the L1 loss.
    )

    @staticmethod
    def assume(settings: RetinaNetSettings, replicas: int, local_inputs: LocalInputs) -> RetinaNetBenchmark:
        if found := local_inputs.data(find_splits):
            train, evaluation, classes, most_boxes = found
        elif settings.mini:
            train, evaluation = map(SizeOnlySplit, mini.IMAGE_COUNTS)
            classes, most_boxes = mini.CLASSES, mini.MOST_BOXES
        else:
            train, evaluation = size_only_splits(RetinaNetBenchmark.official_traits)
            classes, most_boxes = CLASSES, _MOST_BOXES
        checkpoint, is_official = None, False
        if settings.model or settings.trainable_backbone_layers < STAGES:
            find = partial(weights.find_backbone, shape=RetinaNetShape.of(settings, len(classes)))
            checkpoint = local_inputs.weights(find, "resnext50")
            is_official = not checkpoint or weights.is_official(checkpoint)
        inputs = RetinaNetInputs(train, evaluation, checkpoint, classes, most_boxes, is_official)
        return RetinaNetBenchmark(settings, inputs, replicas)

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return _count(self.benchmark.shape).flops

    def fixed_samples(self, micro: int) -> float:
        return 1.6  # In NVIDIA's entries, an H100 takes 18.6 ms for 4 images and 111 ms for 32.

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        """Backward needs the input of each trained convolution, and the logits beside their gradient."""
        shape, images = self.benchmark.shape, self.benchmark.batching.micro
        count, logits = _count(shape), images * shape.classes * PER_CELL * sum(grid**2 for grid in shape.grids)
        loss = logits * (precision.width + (0 if precision.one_graph else _UNFUSED_LOSS * FP32))
        activations = (images * count.inputs + logits) * precision.width
        trained = count.trained * FP32
        return Memory(count.weights * FP32, trained, 2 * trained, activations, count.weights * precision.width + loss)

    def host_work_bytes(self) -> float:
        return len(self.benchmark.inputs.evaluation) * PER_IMAGE * COLUMNS * FP32

    def shallow_copy(self, settings: RetinaNetSettings) -> RetinaNetBenchmark:
        return self.benchmark.variant(replace(settings, resnext_depth="14"), checkpoint=None)

    def on_photographs(self, photographs: Iterable[bytes], folder: Path) -> RetinaNetBenchmark:
        images, boxes = [], []
        for number, photograph in enumerate(photographs):
            (folder / f"{number}.jpg").write_bytes(photograph)
            images.append({"id": number, "file_name": f"{number}.jpg"})
            boxes.append({"image_id": number, "category_id": 0, "bbox": [40, 40, 200, 200]})
        coco = {"images": images, "annotations": boxes, "categories": [{"id": 0}]}
        (folder / "train.json").write_text(json.dumps(coco))
        annotations = convert_into(folder / "arrays", folder / "train.json")
        return self.benchmark.variant(train=Split(shards_of(folder, annotations)))


class _Count(NamedTuple):
    flops: float
    inputs: int
    weights: int
    trained: int


class _CountingKernels(Kernels):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.kept: dict[int, Tensor] = {}

    def stem_convolution(self, images: Tensor, weight: Tensor) -> Tensor:
        return self.biased_convolution([images], weight, weight.new_zeros(len(weight)), stride=2)[0]

    def biased_convolution(
        self, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor, stride: int = 1, groups: int = 1
    ) -> list[Tensor]:
        outputs = super().biased_convolution(inputs, weight, bias, stride, groups)
        for x, y in zip(inputs, outputs, strict=True):
            self.flops += 2 * weight.numel() * y.shape[2] * y.shape[3] * (1 + weight.requires_grad + x.requires_grad)
            self.kept |= {id(x): x} if weight.requires_grad else {}
        return outputs


@cache
@torch.enable_grad()
def _count(shape: RetinaNetShape) -> _Count:
    """Count one image's training step. Frozen layers have no backward pass."""
    with torch.device("meta"):
        model = RetinaNet(shape, kernels := _CountingKernels())
        model.predict(torch.empty(1, shape.image_size, shape.image_size, 3))
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return _Count(kernels.flops, sum(x.numel() for x in kernels.kept.values()), count_parameters(model), trained)


ESTIMATOR = RetinaNetEstimator
