"""ResNet's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mlperf_train.benchmarks.resnet.benchmark import ResNetBenchmark, ResNetInputs
from mlperf_train.benchmarks.resnet.model import ResNet, ResNetShape
from mlperf_train.benchmarks.resnet.settings import ResNetSettings
from mlperf_train.benchmarks.resnet.shards import ClassFolder
from mlperf_train.data.digits import DIGIT_COUNTS
from mlperf_train.data.loader import Batch
from mlperf_train.data.split import Split
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout

_PHOTOGRAPH_CLASSES = 10


class ResNetEstimator(Estimator[ResNetBenchmark]):
    small_model = SmallModel(
        {"RESNET_DEPTH": 14, "RESNET_WIDTH": 16, "IMAGE_SIZE": 64, "BATCHSIZE": 8},
        {"classes": [""] * 16},
        {"fp32": 0.02, "bfloat16": 0.3},  # Rounding changes which ReLUs are active, and which values max pooling picks.
        optimizer="LARS",
    )

    @staticmethod
    def assume(settings: ResNetSettings, replicas: int, local_inputs: LocalInputs) -> ResNetBenchmark:
        traits = ResNetBenchmark.mini_traits if settings.mini else ResNetBenchmark.official_traits
        train, evaluation = map(SizeOnlySplit, DIGIT_COUNTS) if settings.mini else size_only_splits(traits)
        inputs = ResNetInputs(train, evaluation, None, [""] * traits["model"].classes)
        return ResNetBenchmark(settings, inputs, replicas)

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return resnet_flops(self.benchmark.shape, self.benchmark.settings.image_size)

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        """Backward needs each convolution's output for its batch norm, and the activated result for the next layer."""
        model = _skeleton(self.benchmark.shape)
        outputs = _convolutions(model, self.benchmark.settings.image_size)
        values = sum((1 if is_shortcut else 2) * conv.out_channels * pixels for conv, pixels, is_shortcut in outputs)
        weights, kept = count_parameters(model), self.benchmark.batching.micro * values
        return Memory(weights * FP32, weights * FP32, weights * FP32, kept * precision.width, weights * precision.width)

    def shallow_copy(self, settings: ResNetSettings) -> ResNetBenchmark:
        return self.benchmark.variant(replace(settings, resnet_depth="14"))

    def on_photographs(self, photographs: Iterable[bytes], folder: Path) -> ResNetBenchmark:
        classes: dict[int, list[bytes]] = {}
        for number, photograph in enumerate(photographs):
            label = number % _PHOTOGRAPH_CLASSES
            path = folder / str(label) / f"{number}.JPEG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photograph)
            classes.setdefault(label, []).append(path.name.encode())
        shards = [ClassFolder(folder / str(n), len(names), np.array(names), n) for n, names in classes.items()]
        return self.benchmark.variant(train=Split(shards))


def resnet_flops(shape: ResNetShape, image_size: int) -> float:
    model = _skeleton(shape)
    multiply_adds = sum(conv.weight.numel() * pixels for conv, pixels, _ in _convolutions(model, image_size))
    return 6 * (multiply_adds + model.fc.weight.numel())


def _skeleton(shape: ResNetShape) -> ResNet:
    with torch.device("meta"):
        return ResNet(shape, Kernels())


def _convolutions(model: ResNet, side: int) -> Iterator[tuple[nn.Conv2d, int, bool]]:
    """Yield each convolution, the pixels of its output, and whether it is a shortcut, which has no activation."""
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv2d):
            is_shortcut = "downsample" in name
            side = side if is_shortcut else -(-side // conv.stride[0])  # A shortcut's block has already strided.
            yield conv, side**2, is_shortcut
            if conv is model.conv1:  # Max pooling follows it.
                side = -(-side // 2)


ESTIMATOR = ResNetEstimator
