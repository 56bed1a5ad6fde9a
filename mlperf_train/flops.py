"""The arithmetic that training on one sample needs, as MLPerf submitters count it.

Only matmuls and convolutions count, at two operations for each multiply-add. Recomputation and padding do not.
"""

from collections.abc import Sequence
from typing import Any

import torch

from mlperf_train.benchmark import Benchmark
from mlperf_train.data.loader import Batch
from mlperf_train.llama_benchmark import LlamaBenchmark
from mlperf_train.models.bert import BertShape
from mlperf_train.models.llama import LlamaShape
from mlperf_train.models.resnet import ResNetShape


def flops_per_sample(benchmark: Benchmark[Any, Any], batches: Sequence[Batch]) -> float:
    """The mean over these training batches. Only BERT's samples differ."""
    if isinstance(benchmark, LlamaBenchmark):
        spec = benchmark.spec
        return llama_flops(spec.shape, spec.length, frozen=spec.adapters is not None)
    shape = benchmark.traits()["model"]
    if isinstance(shape, BertShape):
        return bert_flops(shape, sample_lengths(batches))
    return resnet_flops(shape, benchmark.settings.image_size)


def sample_lengths(batches: Sequence[Batch]) -> list[int]:
    """The real tokens of each of BERT's samples. Padding is a sequence too, but no sample begins there."""
    lengths = []
    for batch in batches:
        boundaries, firsts = batch["boundaries"].long(), batch["firsts"][batch["next_sentence"] >= 0]
        lengths += (boundaries[torch.searchsorted(boundaries, firsts, right=True)] - firsts).tolist()
    return lengths


def llama_flops(shape: LlamaShape, length: int, frozen: bool) -> float:
    """A frozen matrix needs no gradient of its own. Adapters add under 0.1% to 70B, and are left out."""
    attention_width = shape.qkv_sizes[0]
    block = shape.hidden * (sum(shape.qkv_sizes) + attention_width + 3 * shape.intermediate)
    weights = shape.layers * block + shape.hidden * shape.vocabulary
    causal_attention = 6 * shape.layers * attention_width * length**2
    return (4 if frozen else 6) * weights * length + causal_attention


def bert_flops(shape: BertShape, lengths: Sequence[int]) -> float:
    """The encoder alone."""
    weights = shape.layers * shape.hidden * (4 * shape.hidden + 2 * shape.intermediate)
    attention = 12 * shape.layers * shape.hidden
    return sum(6 * weights * length + attention * length**2 for length in lengths) / len(lengths)


def resnet_flops(shape: ResNetShape, image_size: int) -> float:
    side, channels = _halved(image_size), 64
    multiply_adds = side**2 * 3 * 7 * 7 * channels
    side = _halved(side)
    for stage, blocks in enumerate(shape.blocks):
        width, outputs = shape.width << stage, 256 << stage
        for block in range(blocks):
            multiply_adds += side**2 * channels * width
            if stage and not block:  # Version 1.5 strides in the 3 x 3 convolution.
                side = _halved(side)
            shortcut = 0 if block else channels * outputs
            multiply_adds += side**2 * (9 * width * width + width * outputs + shortcut)
            channels = outputs
    return 6 * (multiply_adds + channels * shape.classes)


def _halved(side: int) -> int:
    return (side + 1) // 2
