"""Peak bytes on the fullest device, by counting the tensors that a training step holds."""

from typing import Any

import torch
from torch import nn

from mlperf_train.benchmark import Benchmark
from mlperf_train.kernels import Kernels
from mlperf_train.llama_benchmark import LlamaBenchmark
from mlperf_train.models.bert import Bert, BertShape
from mlperf_train.models.resnet import ResNet, ResNetShape
from mlperf_train.parallel.layout import Layout
from mlperf_train.planning.llama_memory import LlamaStep, Memory, llama_memory
from mlperf_train.planning.precision import FP32, Precision

_MASKED = 0.15


def estimate_memory(benchmark: Benchmark[Any, Any], layout: Layout, precision: Precision) -> Memory:
    settings, batching, shape = benchmark.settings, benchmark.batching, benchmark.traits()["model"]
    if isinstance(shape, ResNetShape):
        return _resnet(shape, settings.image_size, batching.micro, precision.width)
    if isinstance(shape, BertShape):
        masks = 2 * bool(settings.dropout)
        # The warm-up has a micro-batch of the longest samples, though the data's fill half of their rows.
        return _bert(shape, batching.micro * (benchmark.inputs.longest or shape.positions), masks, precision)
    assert isinstance(benchmark, LlamaBenchmark)
    return llama_memory(LlamaStep(benchmark.spec, batching.micro, batching.accumulation, precision), layout)


def _resnet(shape: ResNetShape, side: int, images: int, width: int) -> Memory:
    """Backward needs each convolution's output for its batch norm, and the activated result for the next layer."""
    with torch.device("meta"):
        model = ResNet(shape, Kernels())
    side = -(-side // 2)
    values = 2 * model.conv1.out_channels * side**2
    side = -(-side // 2)
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
        for name, conv in stage.named_modules():
            if isinstance(conv, nn.Conv2d):
                shortcut = "downsample" in name  # It has no activation, and its stride is counted already.
                side = side if shortcut else -(-side // conv.stride[0])
                values += (1 if shortcut else 2) * conv.out_channels * side**2
    weights = _count(model)
    return Memory(weights * FP32, weights * FP32, weights * FP32, images * values * width, weights * width)


def _bert(shape: BertShape, tokens: int, masks: int, precision: Precision) -> Memory:
    with torch.device("meta"):
        weights = _count(Bert(shape, 0, Kernels()))
    width, narrow = precision.width, precision.narrow
    # The norms' inputs stay in fp32. Then come QKV, the attended values, dropout's masks, and GELU's input.
    layer: float = shape.hidden * (2 * FP32 + 4 * width + masks) + shape.intermediate * width
    inputs = 2 * shape.hidden + shape.intermediate  # Of the matmuls, but for the attended values.
    layer += (inputs + shape.hidden) * narrow.row if narrow else inputs * width
    logits = _MASKED * shape.vocabulary * (width + 3 * FP32)
    kept = tokens * shape.layers * layer
    copies = weights * (narrow.copied if narrow else width)
    return Memory(weights * FP32, weights * FP32, 2 * weights * FP32, kept, tokens * logits + copies)


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
