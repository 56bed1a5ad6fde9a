"""Stable Diffusion's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from mlperf_train.benchmarks.stable_diffusion import mini
from mlperf_train.benchmarks.stable_diffusion.benchmark import StableDiffusionBenchmark, make_inputs
from mlperf_train.benchmarks.stable_diffusion.data import Data, find_data
from mlperf_train.benchmarks.stable_diffusion.frozen import find_frozen
from mlperf_train.benchmarks.stable_diffusion.model import TextEncoder
from mlperf_train.benchmarks.stable_diffusion.settings import StableDiffusionSettings
from mlperf_train.benchmarks.stable_diffusion.shape import Shape
from mlperf_train.benchmarks.stable_diffusion.unet import Level, Residual, Transformer, UNet
from mlperf_train.data.loader import Batch
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout

# With layers of zeros, the first steps would change most weights by less than their rounding.
_SMALL = replace(mini.SHAPE, widths=(64, 64), head_size=64, groups=4, text_width=64, zero_start=False)
# The time of the UNet's forward pass in evaluation, with its share of the frozen networks, in training samples.
# NVIDIA's entries evaluate a checkpoint in 20 minutes on 8 H100 and in 12.5 on 8 GB200, which makes 0.44 and 0.58.
_SAMPLES_FOR_A_PASS = 0.5


class StableDiffusionEstimator(Estimator[StableDiffusionBenchmark]):
    small_model = SmallModel({"BATCHSIZE": 4}, {"shape": _SMALL}, {"fp32": 1e-3, "bfloat16": 0.1})

    @staticmethod
    def assume(settings: StableDiffusionSettings, replicas: int, local_inputs: LocalInputs) -> StableDiffusionBenchmark:
        frozen = None if settings.has_stand_ins else local_inputs.weights(find_frozen, "")
        if settings.mini:
            splits = SizeOnlySplit(mini.SHARDS * mini.SHARD_SAMPLES), SizeOnlySplit(len(mini.CAPTIONS))
            usual = Data(*splits, mini.SHAPE.latent_size)
        else:
            usual = Data(*size_only_splits(StableDiffusionBenchmark.official_traits), Shape().latent_size)
        inputs = make_inputs(settings, local_inputs.data(find_data) or usual, frozen)
        return StableDiffusionBenchmark(settings, inputs, replicas)

    def fixed_samples(self, micro: int) -> float:
        return 4.7  # In the v5.0 entries on GB200, a step takes 38 ms with 8 samples and 110 ms with 32.

    def untimed_samples(self, converged: float) -> float:
        """A run trains to its last step, and then evaluates each checkpoint up to the one that passes."""
        benchmark, batch = self.benchmark, self.benchmark.batching.global_size
        scheduled = benchmark.last_step * batch
        checkpoints = math.ceil(min(converged, scheduled) / batch / next(benchmark.evaluation_steps()))
        passes = checkpoints * len(benchmark.inputs.evaluation) * 2 * benchmark.settings.sampling_steps
        return max(0, scheduled - converged) + passes * _SAMPLES_FOR_A_PASS

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        """The text encoder has no backward pass."""
        shape = self.benchmark.inputs.shape
        text = (
            2 * shape.text_layers * shape.text_length * shape.text_width * (12 * shape.text_width + shape.text_length)
        )
        return 3 * forward_flops(shape) + text

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        shape, width = self.benchmark.inputs.shape, precision.width
        unet, text = _skeletons(shape)
        # A norm keeps its input and its output, and uncompiled also its result before the activation, in fp32.
        norm, kept = (2 * width if precision.one_graph else 2 * FP32 + width), 0
        for module, pixels in _with_pixels(unet):
            if isinstance(module, Residual):
                inputs, outputs = module.norm1.num_channels, module.norm2.num_channels
                kept += pixels * ((inputs + outputs) * norm + inputs * width * (inputs != outputs))
            elif isinstance(module, Transformer):  # Two attentions, the feed-forward layer and the last matmul's input.
                kept += (
                    pixels
                    * module.norm.num_channels
                    * (4 * norm + (6 + 12 + 4 * (not precision.one_graph) + 1) * width)
                )
        trained, frozen = count_parameters(unet), count_parameters(text) * width
        activations = self.benchmark.batching.micro * kept
        if layout.sharding == "optimizer":
            own, gradient = (
                trained * FP32 / layout.shard_size,
                trained * self._gradient_bytes(precision) / layout.shard_size,
            )
            return Memory(own + frozen, gradient, 2 * own, activations, trained * width)
        return Memory(trained * FP32 + frozen, trained * FP32, 2 * trained * FP32, activations, trained * width)

    def trained_parameters(self) -> float:
        return count_parameters(_skeletons(self.benchmark.inputs.shape)[0])

    def shallow_copy(self, settings: Any) -> StableDiffusionBenchmark:
        shape = self.benchmark.inputs.shape
        return self.benchmark.variant(settings, shape=replace(shape, widths=shape.widths[:2], blocks=1, text_layers=1))


@cache
def _skeletons(shape: Shape) -> tuple[UNet, TextEncoder]:
    with torch.device("meta"):
        return UNet(shape, Kernels()), TextEncoder(shape, Kernels())


def _with_pixels(unet: UNet) -> Iterator[tuple[nn.Module, int]]:
    """Yield each block and each convolution between blocks, with the pixels of its output."""
    pixels = unet.shape.latent_size**2
    yield from ((unet.conv_in, pixels), (unet.conv_out, pixels))
    for level in (each for each in unet.modules() if isinstance(each, Level)):
        yield from ((block, pixels) for block in level.blocks())
        if level.resample:
            pixels = pixels // 4 if level.resample.stride == 2 else pixels * 4
            yield level.resample, pixels


def forward_flops(shape: Shape) -> int:
    """Count the UNet's FLOPs as the reference computes it."""
    unet = _skeletons(shape)[0]
    products = unet.linear_1.weight.numel() + unet.linear_2.weight.numel()
    for module, pixels in _with_pixels(unet):
        for name, weight in module.named_parameters():
            rows = (
                1 if "time" in name else shape.text_length if name.startswith(("attn2.to_k", "attn2.to_v")) else pixels
            )
            products += rows * weight.numel() * (weight.ndim > 1)
        if isinstance(module, Transformer):
            products += 2 * pixels * (pixels + shape.text_length) * module.norm.num_channels
    return 2 * products


ESTIMATOR = StableDiffusionEstimator
