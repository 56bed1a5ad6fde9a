"""BERT's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import torch

from mlperf_train.benchmarks.bert.benchmark import BertBenchmark, BertInputs
from mlperf_train.benchmarks.bert.data import holds_packed_rows
from mlperf_train.benchmarks.bert.fast_path import Obstacle, find_rows, needs_one_shape, odd_micro_batch
from mlperf_train.benchmarks.bert.layout import find_files
from mlperf_train.benchmarks.bert.mini import LONGEST
from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bert.packed import packed_files
from mlperf_train.benchmarks.bert.rows import Rows
from mlperf_train.benchmarks.bert.settings import BertSettings
from mlperf_train.benchmarks.bert.shapes import ROW_COUNTS_AS
from mlperf_train.benchmarks.bert.weights import find_weights, skeleton
from mlperf_train.data.loader import Batch
from mlperf_train.interface.estimator import (
    TRANSFORMER_TOLERANCES,
    Estimator,
    LocalInputs,
    SmallModel,
    size_only_splits,
)
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.interface.step_counts import StepCounts, weight_bytes
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.weights.checkpoint import Checkpoint

_MASKED = 0.15
_SHALLOW_LAYERS = 4
_FILES_LOOKED_AT = 4


class BertEstimator(Estimator[BertBenchmark]):
    small_model = SmallModel(
        {"BATCHSIZE": 8, "DROPOUT": 0},
        {"shape": BertShape(layers=2, hidden=128, heads=2, intermediate=256, vocabulary=500, positions=128)},
        TRANSFORMER_TOLERANCES,
        compiled=("plain",),
        optimizer="LAMB",
    )

    @staticmethod
    def assume(settings: BertSettings, replicas: int, local_inputs: LocalInputs) -> BertBenchmark:
        traits = BertBenchmark.mini_traits if settings.mini else BertBenchmark.official_traits
        usual = Checkpoint(Path(settings.model or traits["checkpoint"]), []), traits["model"]
        checkpoint, shape = local_inputs.weights(find_weights, traits["checkpoint"]) or usual
        longest = min(LONGEST, shape.positions) if settings.mini and not settings.datadir else None
        inputs = BertInputs(*size_only_splits(BertBenchmark.official_traits), checkpoint, shape, longest)
        seen = local_inputs.data(lambda datadir: _local_rows(settings, datadir, shape.positions))
        rows, obstacle = seen or (None, odd_micro_batch(settings) if settings.packed_rows else None)
        # Only the settings choose packed rows, so `bench` times the same shapes before and after `prepare`.
        if settings.packed_rows or (not seen and needs_one_shape(settings, replicas)):
            rows = None if odd_micro_batch(settings) else rows or Rows(inputs.train)
        return BertBenchmark(settings, replace(inputs, rows=rows, obstacle=obstacle), replicas)

    def slow_paths(self) -> list[str]:
        benchmark, obstacle = self.benchmark, self.benchmark.inputs.obstacle
        return [obstacle.explained(benchmark.settings, benchmark.batching.replicas)] if obstacle else []

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return bert_flops(self.benchmark.inputs.shape, sample_lengths(batches))

    def tokens_per_sample(self, batches: Sequence[Batch]) -> float:
        return fmean(sample_lengths(batches))

    @property
    def layers(self) -> int:
        return self.benchmark.inputs.shape.layers

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        benchmark, shape = self.benchmark, self.benchmark.inputs.shape
        weights = _parameters(shape)
        longest = benchmark.inputs.longest or shape.positions
        if benchmark.inputs.rows and not benchmark.inputs.obstacle:
            tokens = benchmark.batching.micro // ROW_COUNTS_AS * shape.positions
        else:  # Real samples average half this length, but the warm-up runs a micro-batch of the longest.
            tokens = benchmark.batching.micro * longest
        width, low, masks = precision.width, precision.low, 2 * bool(benchmark.settings.dropout)
        # The norms' fp32 inputs, QKV, the attention output, the dropout masks and GELU's input.
        layer: float = shape.hidden * (2 * FP32 + 4 * width + masks) + shape.intermediate * width
        inputs = 2 * shape.hidden + shape.intermediate  # The matmuls' inputs, except the attention output.
        layer += (inputs + shape.hidden) * low.activation if low else inputs * width
        if precision.kernels.keeps_scores:  # Dropout also keeps its mask and its output.
            layer += shape.heads * longest * width * (1 + masks)
        logits = _MASKED * shape.vocabulary * (width + 3 * FP32)
        kept = tokens * shape.layers * layer
        if layout.sharding == "optimizer":
            shard = weights * FP32 / layout.shard_size
            gradients = shard if benchmark.batching.accumulation > 1 else shard * width / FP32
            copies = weights * (low.weight_copy if low else 0)
            return Memory(shard + weights * width, gradients, 2 * shard, kept, tokens * logits + copies)
        copies = weights * (low.weight_copy if low else width)
        return Memory(weights * FP32, weights * FP32, 2 * weights * FP32, kept, tokens * logits + copies)

    def counts(self, layout: Layout, precision: Precision) -> StepCounts:
        """A sample is assumed to fill half of a row, as the official ones do on average."""
        batching, shape = self.benchmark.batching, self.benchmark.inputs.shape
        length, weights = shape.positions // 2, _parameters(shape)
        tokens, matmuls = batching.per_replica * length, bert_flops(shape, [1]) * length
        others = bert_flops(shape, [length]) - matmuls + 6 * _MASKED * length * shape.hidden * shape.vocabulary
        summed = self._gradient_bytes(precision)
        return StepCounts(
            batching.per_replica * matmuls,
            batching.per_replica * others,
            tokens * shape.hidden * shape.layers,
            weights / layout.shard_size,
            *weight_bytes(layout, weights, weights * precision.width, summed, batching.accumulation),
        )

    def check_shapes(self, layout: Layout, kernels: Kernels) -> None:
        skeleton(replace(self.benchmark.inputs.shape, layers=1), kernels=kernels)

    def shallow_copy(self, settings: BertSettings) -> BertBenchmark:
        shape = self.benchmark.inputs.shape
        return self.benchmark.variant(settings, shape=replace(shape, layers=min(shape.layers, _SHALLOW_LAYERS)))


@cache
def _parameters(shape: BertShape) -> int:
    """`plan --nodes` asks this for every candidate."""
    return count_parameters(skeleton(shape))


def _local_rows(settings: BertSettings, datadir: Path, positions: int) -> tuple[Rows | None, Obstacle | None]:
    """Look at only a few files, since counting the whole set takes minutes."""
    files = find_files(datadir, settings.evaldir).train
    packed = packed_files(list(filter(holds_packed_rows, files[:_FILES_LOOKED_AT])))
    return find_rows(settings, files, packed, positions)


def sample_lengths(batches: Sequence[Batch]) -> list[int]:
    """Return each sample's length without padding. Padding forms sequences too, but is not listed in `firsts`."""
    lengths = []
    for batch in batches:
        boundaries, firsts = batch["boundaries"].long(), batch["firsts"].unique()  # Spare slots are 0.
        lengths += (boundaries[torch.searchsorted(boundaries, firsts, right=True)] - firsts).tolist()
    return lengths


def bert_flops(shape: BertShape, lengths: Sequence[int]) -> float:
    """Count the FLOPs of the encoder only."""
    weights = shape.layers * shape.hidden * (4 * shape.hidden + 2 * shape.intermediate)
    attention = 12 * shape.layers * shape.hidden
    return sum(6 * weights * length + attention * length**2 for length in lengths) / len(lengths)


ESTIMATOR = BertEstimator
