"""The estimator of a benchmark that brings none. It measures a few samples' training step on the CPU."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mlperf_train.data.datasets import own_randomness
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.interface.dataset_benchmark import DatasetBenchmark
from mlperf_train.interface.estimator import Estimator
from mlperf_train.interface.memory import FP32, Memory, Precision
from mlperf_train.interface.whole_model import WholeModel
from mlperf_train.parallel.layout import Layout

_FEW = 2  # Batch norm needs two samples.


class _Measures(NamedTuple):
    flops_per_sample: float
    activations_per_sample: float  # These count values, not bytes.
    weights: int
    trained: int
    optimizer_state: int


class MeasuredEstimator(Estimator[DatasetBenchmark]):
    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return self._measures.flops_per_sample

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        found, stage = self._measures, 3 if layout.uses_fsdp else layout.zero_stage
        state, gradients, weights = (FP32 / (layout.shard_size if stage >= first else 1) for first in (1, 2, 3))
        activations = found.activations_per_sample * self.benchmark.batching.micro * precision.width
        cast = found.weights * precision.width * (precision.width < FP32 and stage < 3)
        return Memory(
            found.weights * weights, found.trained * gradients, found.optimizer_state * state, activations, cast
        )

    def small_copy(self, alignment: int) -> DatasetBenchmark:
        return self.benchmark

    @cached_property
    def _measures(self) -> _Measures:
        with own_randomness():
            model = self.benchmark.whole_model(torch.device("cpu"))
            trained = [each for each in model.parameters() if each.requires_grad]
            fewer, more = (self._saved_values(model, size) for size in (_FEW, 2 * _FEW))
            # The counter does not know the CPU's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                self.benchmark.loss(model, self._batch(_FEW)).backward()
            optimizer = self.benchmark.build_optimizer(trained)
            optimizer.step()
        state = [value for each in optimizer.state.values() for value in each.values() if isinstance(value, Tensor)]
        sizes = (sum(map(torch.numel, tensors)) for tensors in (model.parameters(), trained, state))
        return _Measures(counter.get_total_flops() / _FEW, max(0, more - fewer) / _FEW, *sizes)

    def _saved_values(self, model: WholeModel, size: int) -> int:
        """Count what autograd keeps for backward. The weights are among it, so only differences are meaningful."""
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                saved[storage.data_ptr()] = storage.nbytes() // FP32
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.benchmark.loss(model, self._batch(size))
        return sum(saved.values())

    def _batch(self, size: int) -> Batch:
        return all_real(self.benchmark.synthetic_batch(size, torch.Generator().manual_seed(0)), size)
