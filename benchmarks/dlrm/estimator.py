"""DLRM's FLOPs and memory for `plan` and `bench`, and its small model for `doctor`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch

from mlperf_train.benchmarks.dlrm import mini
from mlperf_train.benchmarks.dlrm.benchmark import DlrmBenchmark, DlrmInputs
from mlperf_train.benchmarks.dlrm.layout import CRITEO
from mlperf_train.benchmarks.dlrm.model import DlrmShape, Network
from mlperf_train.benchmarks.dlrm.settings import STRIP, DlrmSettings
from mlperf_train.benchmarks.dlrm.sharding import shard
from mlperf_train.data.loader import Batch
from mlperf_train.interface.estimator import Estimator, LocalInputs, SizeOnlySplit, SmallModel, size_only_splits
from mlperf_train.interface.memory import FP32, Memory, Precision, count_parameters
from mlperf_train.parallel.layout import Layout

_KEPT_FEATURES = 10  # The sums, their gradient and x0, two tensors for each cross layer, and one in progress.
_KEPT_WIDTHS = 41  # The outputs of all other layers, in multiples of the tables' width.
_SORTED_KEY_BYTES = 40  # The key as it arrives and as it is used, and the sort's input, output and scratch.
_COPIES_WITHOUT_KERNELS = 6  # Of each looked-up row, in the portable update.
_SHALLOW_ROWS = 100_000


class DlrmEstimator(Estimator[DlrmBenchmark]):
    small_model = SmallModel(
        {"EMBEDDING_DIM": 16, "MAX_TABLE_ROWS": 64, "BATCHSIZE": 128},
        {},
        {"fp32": 0.02, "bfloat16": 0.3},  # Rounding changes which ReLUs are active.
        optimizer="Adagrad",
    )

    @staticmethod
    def assume(settings: DlrmSettings, replicas: int, local_inputs: LocalInputs) -> DlrmBenchmark:
        if not (inputs := local_inputs.data(lambda folder: DlrmBenchmark.find_inputs(settings, folder))):
            official = size_only_splits(DlrmBenchmark.official_traits)
            train, evaluation = map(SizeOnlySplit, mini.COUNTS) if settings.mini else official
            inputs = DlrmInputs(train, evaluation, None, mini.LAYOUT if settings.mini else CRITEO)
        return DlrmBenchmark(settings, inputs, replicas)

    def fixed_samples(self, micro: int) -> float:
        return 8000  # In NVIDIA's entries, a step of H100s takes 3.5 ms with 6912 samples each, and 2.4 ms with 2112.

    def imbalance(self, layout: Layout) -> float:
        """Every holder of a table sorts all its indices, and an index costs about as much as a strip of columns."""
        shape = self.benchmark.shape
        sharding = shard(shape.rows, shape.lookups, shape.width, layout.dp)
        busiest = max(sharding.totals(shape.lookups)) * (sharding.width + STRIP)
        return busiest / (sum(shape.lookups) * (shape.width + STRIP) / layout.dp)

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return 6 * sum(each.numel() for each in _skeleton(self.benchmark.shape).parameters() if each.ndim > 1)

    def trained_parameters(self) -> float:
        """The tables are left out, since the warm-up does not copy them."""
        return count_parameters(_skeleton(self.benchmark.shape))

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        shape, batching, settings = self.benchmark.shape, self.benchmark.batching, self.benchmark.settings
        sharding, dense = shard(shape.rows, shape.lookups, shape.width, layout.dp), self.trained_parameters()
        weights = (dense + max(sharding.totals(shape.rows)) * sharding.width) * FP32
        activations = batching.micro * (_KEPT_FEATURES * shape.features + _KEPT_WIDTHS * shape.width) * precision.width
        # The sums and their gradients are kept for the whole step, and so are the keys.
        sums = 3 * batching.per_replica * shape.features * precision.width
        portable = (
            settings.compile is False or settings.device == "hpu" or (settings.device == "cpu" and settings.compile)
        )
        each_key = _SORTED_KEY_BYTES + (_COPIES_WITHOUT_KERNELS * sharding.width * FP32 if portable else 0)
        keys = max(sharding.totals(shape.lookups)) * batching.global_size * each_key
        return Memory(weights, dense * FP32, weights, activations, sums + keys + dense * precision.width)

    def memory_remedies(self) -> list[str]:
        return ["cut the tables with MAX_TABLE_ROWS", "lower EMBEDDING_DIM"]

    def shallow_copy(self, settings: DlrmSettings) -> DlrmBenchmark:
        rows = min(_SHALLOW_ROWS, settings.max_table_rows or _SHALLOW_ROWS)
        return DlrmBenchmark(replace(settings, max_table_rows=rows), self.benchmark.inputs, replicas=1)


@cache
def _skeleton(shape: DlrmShape) -> Network:
    with torch.device("meta"):
        return Network(shape)


ESTIMATOR = DlrmEstimator
