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
from mlperf_train.planning.llama_memory import FP32, LlamaStep, Memory, llama_memory

_FILLED = 0.5  # Of a BERT row, on average. The padding is never computed.
_MASKED = 0.15


def estimate_memory(benchmark: Benchmark[Any, Any], layout: Layout) -> Memory:
    settings, batching, shape = benchmark.settings, benchmark.batching, benchmark.traits()["model"]
    width = FP32 if settings.device == "cpu" else 2
    if isinstance(shape, ResNetShape):
        return _resnet(shape, settings.image_size, batching.micro, width)
    if isinstance(shape, BertShape):
        return _bert(shape, batching.micro, width)
    assert isinstance(benchmark, LlamaBenchmark)
    return llama_memory(LlamaStep(benchmark.spec, batching.micro, batching.accumulation, width), layout)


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


def _bert(shape: BertShape, rows: int, width: int) -> Memory:
    with torch.device("meta"):
        weights = _count(Bert(shape, 0, Kernels()))
    tokens = rows * shape.positions * _FILLED
    # The norms' inputs stay in fp32. Then come the inputs of two matmuls, QKV, the attended values and two masks.
    layer = shape.hidden * (2 * FP32 + 6 * width + 2) + 2 * shape.intermediate * width
    logits = _MASKED * shape.vocabulary * (width + 3 * FP32)
    kept = tokens * shape.layers * layer
    return Memory(weights * FP32, weights * FP32, 2 * weights * FP32, kept, tokens * logits + weights * width)


def _count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
