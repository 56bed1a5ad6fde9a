"""RetinaNet's batches, loss, schedule, metric and log keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.retinanet import mini, weights
from mlperf_train.benchmarks.retinanet.anchors import ASPECT_RATIOS
from mlperf_train.benchmarks.retinanet.data import find_splits, is_open_images
from mlperf_train.benchmarks.retinanet.detections import CLASS
from mlperf_train.benchmarks.retinanet.metric import NO_IMAGE, MeanAveragePrecision
from mlperf_train.benchmarks.retinanet.model import RetinaNet
from mlperf_train.benchmarks.retinanet.settings import RetinaNetSettings
from mlperf_train.benchmarks.retinanet.shape import GROUP_WIDTH, STAGES, RetinaNetShape
from mlperf_train.benchmarks.retinanet.shard import coco_shards, rows_of, truth_of
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import Stretch
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Sample, Split
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.interface.images import ImageBenchmark
from mlperf_train.interface.metric import Metric
from mlperf_train.ops.kernels import Kernels
from mlperf_train.weights.save import save_weights

_OFFICIAL_BACKBONE = "IMAGENET1K_V1"
_USUAL_BOXES = 8  # About the mean of Open Images.


@dataclass(frozen=True)
class RetinaNetInputs(Inputs):
    classes: list[str]
    most_boxes: int  # In any training image.
    official_backbone: bool


class RetinaNetBenchmark(ImageBenchmark[RetinaNetSettings, RetinaNetInputs]):
    useful_workers = 12
    has_host_metric = True
    official_traits: ClassVar[dict[str, Any]] = {
        "model": RetinaNetShape(),
        "checkpoint": _OFFICIAL_BACKBONE,
        "training samples": 1_170_301,
        "evaluation samples": 24_781,
        "FLIP": True,
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": RetinaNetShape(
            (1, 1, 1, 1), 4, 16, 32, STAGES, image_size=64, anchor_size=16, classes=len(mini.CLASSES)
        ),
        "checkpoint": "none",
        "FLIP": False,
    }

    def __init__(self, settings: RetinaNetSettings, inputs: RetinaNetInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        self.shape = RetinaNetShape.of(settings, len(inputs.classes))
        self._fixed_shapes = True

    @staticmethod
    def find_inputs(settings: RetinaNetSettings, datadir: Path | None) -> RetinaNetInputs:
        train, evaluation, classes, most_boxes = find_splits(datadir)
        if not settings.model and settings.trainable_backbone_layers == STAGES:
            return RetinaNetInputs(train, evaluation, None, classes, most_boxes, False)
        checkpoint = weights.find_backbone(settings.model, RetinaNetShape.of(settings, len(classes)))
        return RetinaNetInputs(train, evaluation, checkpoint, classes, most_boxes, weights.is_official(checkpoint))

    @staticmethod
    def build_mini_data(settings: RetinaNetSettings, folder: Path) -> None:
        mini.write_mini(folder)

    def verify_weights(self) -> None:
        if self.inputs.checkpoint:
            self.inputs.checkpoint.load(weights.skeleton(self.shape).state_dict())

    def verify_evaluation(self) -> None:
        self._truth()

    def _truth(self) -> np.ndarray:
        truth = truth_of(self.inputs.evaluation)
        if truth["crowd"].all():
            raise InputError("the held-out images have no box, so they cannot measure what training learns")
        return truth

    def training_split(self, seed: int) -> Split:
        """Every rank calls this before the clock, so no node converts on it."""
        for shard in coco_shards(self.inputs.train) + coco_shards(self.inputs.evaluation):
            shard.annotations.build()
        return self.inputs.train

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        self._fixed_shapes = kernels.fixed_shapes

    @cached_property
    def images(self) -> ImagePipeline:
        size, shown = self.settings.image_size, not is_open_images(self.inputs.classes)
        view = Stretch(size, "bilinear", self.settings.flip, as_displayed=shown)
        return ImagePipeline(self.settings.decoder, view, view)

    @cached_property
    def _evaluation_rows(self) -> np.ndarray:
        return rows_of(self.inputs.evaluation)

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        batch = self.images.collate(samples, seeds)
        if seeds is None:
            positions = np.searchsorted(self._evaluation_rows, [sample["row"] for sample in samples])
            sizes = torch.tensor([sample["size"] for sample in samples], dtype=torch.float32)
            return batch | {"positions": torch.from_numpy(positions), "sizes": sizes}
        return batch | self._padded([self._targets(sample, seed) for sample, seed in zip(samples, seeds, strict=True)])

    def _targets(self, sample: Sample, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of the boxes in the view, and their classes. As in the reference, crowds are kept."""
        (width, height), boxes = sample["size"], sample["boxes"]
        limits = np.array([width, height] * 2, np.float32)
        corners = np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1).clip(0, limits)
        if self.images.training.cut(height, width, (), seed).flip:
            corners[:, [0, 2]] = limits[0] - corners[:, [2, 0]]
        corners *= np.float32(self.settings.image_size) / limits
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        return corners[has_area], sample["labels"][has_area]

    def _padded(self, targets: list[tuple[np.ndarray, np.ndarray]]) -> Batch:
        most = self.inputs.most_boxes if self._fixed_shapes else max(1, *(len(labels) for _, labels in targets))
        boxes, labels = np.zeros((len(targets), most, 4), np.float32), np.zeros((len(targets), most), np.int64)
        for row, (corners, classes) in enumerate(targets):
            boxes[row, : len(classes)], labels[row, : len(classes)] = corners, classes
        return {"boxes": torch.from_numpy(boxes), "labels": torch.from_numpy(labels)}

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        side, boxes = self.settings.image_size, min(_USUAL_BOXES, self.inputs.most_boxes)
        starts, sides = torch.rand(2, size, boxes, 2, generator=generator) * (side - 8) / 2
        corners = torch.cat([starts, starts + sides + 8], 2).numpy()
        labels = torch.randint(self.shape.classes, (size, boxes), generator=generator).numpy()
        pixels = torch.randint(256, (size, side, side, 3), dtype=torch.uint8, generator=generator)
        return {"pixels": pixels} | self._padded(list(zip(corners, labels, strict=True)))

    def warm_up_batches(self, size: int, generator: torch.Generator, training: bool = True) -> Iterator[Batch]:
        batch = self.synthetic_batch(size, generator)
        places = {"positions": torch.full((size,), NO_IMAGE), "sizes": torch.ones(size, 2)}
        yield batch if training else {"pixels": batch["pixels"]} | places

    def build_model(self, backend: Backend) -> nn.Module:
        model, checkpoint = RetinaNet(self.shape, backend.kernels), self.inputs.checkpoint
        if checkpoint and checkpoint.files:  # The weights that `bench` and `doctor` draw would hold negative variances.
            checkpoint.load(model.backbone["body"].state_dict())
        return model.to(backend.device, memory_format=backend.kernels.image_layout)  # type: ignore[call-overload]

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        return cast(RetinaNet, model).parts()

    @property
    def last_step(self) -> int:
        return self.steps_for(self.settings.numepochs)

    def learning_rate(self, step: int) -> float:
        settings, warm_up = self.settings, self.steps_for(self.settings.warmup_epochs)
        if step >= warm_up:
            return settings.lr
        return settings.lr * (settings.warmup_factor + (1 - settings.warmup_factor) * step / warm_up)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["pixels"], batch["boxes"], batch["labels"])

    def evaluation_steps(self) -> Iterator[int]:
        return map(self.steps_for, count(1))

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the images' positions in the set, and their detections in pixels of the original images."""
        found = cast(RetinaNet, model).detect(batch["pixels"])
        scales = (batch["sizes"] / self.settings.image_size).repeat(1, 2)[:, None]
        return batch["positions"], torch.cat([found[..., :CLASS] * scales, found[..., CLASS:]], 2)

    def build_metric(self, backend: Backend) -> Metric:
        return MeanAveragePrecision(self.settings.facts.metric, backend, len(self.inputs.evaluation), self._truth)

    def hyperparameters(self) -> dict[str, Any]:
        """Without weight decay, the default optimizer is Adam."""
        return {
            "opt_name": "adam",
            "opt_base_learning_rate": self.settings.lr,
            "opt_weight_decay": self.adamw.weight_decay,
            "opt_learning_rate_warmup_epochs": self.settings.warmup_epochs,
            "opt_learning_rate_warmup_factor": self.settings.warmup_factor,
        }

    def traits(self) -> dict[str, Any]:
        other = "another file" if self.inputs.checkpoint else "none"
        checkpoint = _OFFICIAL_BACKBONE if self.inputs.official_backbone else other
        return super().traits() | {"model": self.shape, "checkpoint": checkpoint}

    def save(self, model: nn.Module, folder: Path) -> None:
        shape = self.shape
        config = {"layers": shape.blocks, "groups": shape.groups, "width_per_group": GROUP_WIDTH}
        config |= {"pyramid_width": shape.pyramid_width, "image_size": shape.image_size}
        anchors = {"anchor_sizes": shape.anchor_sizes, "aspect_ratios": [ASPECT_RATIOS] * len(shape.grids)}
        save_weights(
            folder,
            weights.at_full_width(model.state_dict(), shape),
            {**config, **anchors, "classes": self.inputs.classes},
        )


BENCHMARK = RetinaNetBenchmark
