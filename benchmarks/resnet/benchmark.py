"""ResNet's batches, loss, schedule, metric and log keys."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.resnet.data import find_images
from mlperf_train.benchmarks.resnet.labels import WORDNET_ID
from mlperf_train.benchmarks.resnet.model import ResNet, ResNetShape
from mlperf_train.benchmarks.resnet.settings import ResNetSettings
from mlperf_train.data.digits import digits
from mlperf_train.data.images.pipeline import ImagePipeline
from mlperf_train.data.images.views import CenterCrop, RandomCrop
from mlperf_train.data.loader import Batch
from mlperf_train.data.overlap import has_official_counts
from mlperf_train.data.split import Sample, read_through
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import Inputs
from mlperf_train.interface.images import ImageBenchmark
from mlperf_train.ops.optim import Lars
from mlperf_train.weights.save import save_weights

_CHANNEL_MEANS = (123.68, 116.78, 103.94)
_BLOCKS = {"14": (1, 1, 1, 1), "26": (2, 2, 2, 2), "50": (3, 4, 6, 3)}
_EVALUATION_MARGIN = 256 / 224
_END_RATE = 1e-4
_DECAY_POWER = 2


@dataclass(frozen=True)
class ResNetInputs(Inputs):
    classes: list[str]


class Classifier(nn.Module):
    """The input transform and the network, so that pixels are uploaded as uint8 and both compile together."""

    def __init__(self, shape: ResNetShape, backend: Backend) -> None:
        super().__init__()
        self.network = ResNet(shape, backend.kernels)
        self.network.to(backend.device, memory_format=backend.kernels.image_layout)  # type: ignore[call-overload]
        self.means = torch.tensor(_CHANNEL_MEANS, device=backend.device)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network((pixels - self.means).permute(0, 3, 1, 2))  # This view is channels-last.


class ResNetBenchmark(ImageBenchmark[ResNetSettings, ResNetInputs]):
    useful_workers = 16
    official_traits: ClassVar[dict[str, Any]] = {
        "model": ResNetShape(),
        "training samples": 1_281_167,
        "evaluation samples": 50_000,
        "IMAGE_SIZE": 224,
        "CROP_MIN_AREA": 0.05,
        "FLIP": True,
        "EVAL_PERIOD": 4,
        "EVAL_OFFSET": range(4),
    }
    mini_traits: ClassVar[dict[str, Any]] = {
        "model": ResNetShape(_BLOCKS["14"], width=16, classes=10),
        "IMAGE_SIZE": 32,
        "CROP_MIN_AREA": 0.6,
        "FLIP": False,
        "EVAL_PERIOD": 1,
        "EVAL_OFFSET": 0,
    }

    def __init__(self, settings: ResNetSettings, inputs: ResNetInputs, replicas: int) -> None:
        super().__init__(settings, inputs, replicas)
        self.shape = ResNetShape(_BLOCKS[settings.resnet_depth], settings.resnet_width, len(inputs.classes))
        # Leftover samples begin the next epoch. A one-epoch run on a user's images takes an extra step for them.
        steps, left_over = divmod(len(inputs.train), self.batching.global_size)
        is_only_epoch = settings.numepochs == 1 and settings.datadir and not self._is_imagenet
        self._steps_per_epoch = max(1, steps + bool(left_over and is_only_epoch))
        self._warmup_steps = settings.warmup_epochs * self._steps_per_epoch
        self._schedule_steps = settings.numepochs * self._steps_per_epoch
        self._decay_steps = self._schedule_steps - self._warmup_steps + 1

    @staticmethod
    def find_inputs(settings: ResNetSettings, datadir: Path | None) -> ResNetInputs:
        train, evaluation, classes = find_images(datadir)
        return ResNetInputs(train, evaluation, None, classes)

    @staticmethod
    def build_mini_data(settings: ResNetSettings, folder: Path) -> None:
        for name, image, label, held_out in digits():
            path = folder / ("val" if held_out else "train") / str(label) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            image.resize((32, 32), Image.Resampling.BICUBIC).save(path)  # At 8 x 8, a crop would cut off whole strokes.

    @property
    def images(self) -> ImagePipeline:
        settings, size, shown = self.settings, self.settings.image_size, not self._is_imagenet
        training = RandomCrop(size, "bilinear", settings.crop_min_area, settings.flip, as_displayed=shown)
        evaluation = CenterCrop(size, "bilinear", round(size * _EVALUATION_MARGIN), as_displayed=shown)
        return ImagePipeline(settings.decoder, training, evaluation)

    @cached_property
    def _is_imagenet(self) -> bool:
        """Whether the data is ImageNet or a subset of it. As in the reference, its EXIF orientation is ignored."""
        inputs = self.inputs
        by_counts = has_official_counts(inputs.train, inputs.evaluation, self.official_traits)
        return by_counts or all(map(WORDNET_ID.fullmatch, inputs.classes))

    def verify_evaluation(self) -> None:
        """Read the samples, since TFRecords do not list their classes anywhere else."""
        shards = self.inputs.evaluation.shards
        labels = (sample["label"] for sample in read_through(shards))
        if all(label == following for label, following in pairwise(labels)):
            where = shards[0].path
            raise InputError(f"the evaluation set in {where} has one class, so it cannot measure what training learns")

    def collate(self, samples: list[Sample], seeds: Sequence[int] | None) -> Batch:
        for sample in samples:
            if not 0 <= sample["label"] < len(self.inputs.classes):
                raise InputError(f"{sample['origin']} has label {sample['label'] + 1}, and labels must be 1 to 1000")
        return self.images.collate(samples, seeds) | {"labels": torch.tensor([sample["label"] for sample in samples])}

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        side = self.settings.image_size
        return {
            "pixels": torch.randint(256, (size, side, side, 3), dtype=torch.uint8, generator=generator),
            "labels": torch.randint(len(self.inputs.classes), (size,), generator=generator),
        }

    def build_model(self, backend: Backend) -> nn.Module:
        return Classifier(self.shape, backend)

    def build_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        return Lars(parameters, self.settings.mom, self.settings.wd, self.settings.larseta)

    @property
    def last_step(self) -> int:
        """An official run may evaluate only on the rules' cadence, and the rules do not limit its epochs.

        It therefore goes on at the final rate until an evaluation has seen the whole schedule.
        """
        if not self._is_official:
            return self._schedule_steps
        return next(step for step in self.evaluation_steps() if step >= self._schedule_steps)

    @cached_property
    def _is_official(self) -> bool:
        settings, wanted = self.settings, self.official_traits
        return (
            has_official_counts(self.inputs.train, self.inputs.evaluation, wanted)
            and settings.quality_target == settings.facts.target
            and settings.eval_offset < settings.numepochs  # A shorter run would end before its first evaluation.
            and all(wanted[name] == value or name == "EVAL_OFFSET" for name, value in self.traits().items())
            and settings.eval_offset in wanted["EVAL_OFFSET"]
        )

    def learning_rate(self, step: int) -> float:
        if step < self._warmup_steps:
            return self.settings.lr * step / self._warmup_steps
        remaining = max(0, 1 - (step - self._warmup_steps) / self._decay_steps)
        return _END_RATE + (self.settings.lr - _END_RATE) * remaining**_DECAY_POWER

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch["pixels"]).float()
        return F.cross_entropy(logits, batch["labels"], reduction="sum", label_smoothing=self.settings.labelsmoothing)

    def evaluation_steps(self) -> Iterator[int]:
        first_epoch = self.settings.eval_offset + 1  # NVIDIA's offset counts epochs from 0.
        return count(first_epoch * self._steps_per_epoch, self.settings.eval_period * self._steps_per_epoch)

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor]:
        return (model(batch["pixels"]).argmax(1) == batch["labels"],)

    def epoch_num(self, step: int) -> float:
        return step // self._steps_per_epoch

    def hyperparameters(self) -> dict[str, Any]:
        return {
            "opt_name": "lars",
            "lars_opt_base_learning_rate": self.settings.lr,
            "lars_opt_end_learning_rate": _END_RATE,
            "lars_opt_learning_rate_warmup_epochs": self.settings.warmup_epochs,
            "lars_opt_learning_rate_decay_steps": self._decay_steps,
            "lars_opt_learning_rate_decay_poly_power": _DECAY_POWER,
            "lars_epsilon": 0.0,
            "lars_opt_momentum": self.settings.mom,
            "lars_opt_weight_decay": self.settings.wd,
            "model_bn_span": self.batching.micro,
        }

    def closed_division_breaches(self) -> list[str]:
        settings = self.settings
        doublings = math.log2(settings.wd / 1e-4) if settings.wd else 0.5
        legal = {
            f"WD={settings.wd:g} (closed: 0.0001 times a power of 2)": abs(doublings - round(doublings)) < 1e-6,
            f"MOM={settings.mom:g} (closed: 0.9)": settings.mom == 0.9 or self.batching.global_size >= 32768,
            f"LARSETA={settings.larseta:g} (closed: 0.001)": settings.larseta == 0.001,
            f"LABELSMOOTHING={settings.labelsmoothing:g} (closed: 0 or 0.1)": settings.labelsmoothing in (0, 0.1),
        }
        return [breach for breach, kept in legal.items() if not kept]

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Classifier)
        config = {
            "layers": self.shape.blocks,
            "width_per_group": self.shape.width,
            "classes": self.inputs.classes,
            "image_size": self.settings.image_size,
            "channel_means": _CHANNEL_MEANS,
        }
        save_weights(folder, model.network.state_dict(), config)


BENCHMARK = ResNetBenchmark
