"""The arithmetic that training on one sample needs."""

from collections.abc import Sequence
from typing import Any

from mlperf_train.benchmark import Benchmark
from mlperf_train.benchmarks.bert.outline import bert_flops, sample_lengths
from mlperf_train.benchmarks.resnet.outline import resnet_flops
from mlperf_train.data.loader import Batch
from mlperf_train.outline import outline_of

__all__ = ["bert_flops", "flops_per_sample", "resnet_flops", "sample_lengths"]


def flops_per_sample(benchmark: Benchmark[Any, Any], batches: Sequence[Batch]) -> float:
    return outline_of(benchmark).flops_per_sample(batches)
