"""The estimator of a user's benchmark. It measures a few samples' training step on the CPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mlperf_train.data.datasets import own_randomness
from mlperf_train.data.loader import Batch, all_real
from mlperf_train.interface.dataset_benchmark import DatasetBenchmark
from mlperf_train.interface.dataset_settings import DatasetSettings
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
        return _measure(self.benchmark.inputs.found_with).flops_per_sample

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        found, stage = _measure(self.benchmark.inputs.found_with), 3 if layout.uses_fsdp else layout.zero_stage
        state, gradients, weights = (FP32 / (layout.shard_size if stage >= first else 1) for first in (1, 2, 3))
        activations = found.activations_per_sample * self.benchmark.batching.micro * precision.width
        cast = found.weights * precision.width * (precision.width < FP32)
        return Memory(
            found.weights * weights, found.trained * gradients, found.optimizer_state * state, activations, cast
        )


@lru_cache(1)
def _measure(settings: DatasetSettings) -> _Measures:
    benchmark = DatasetBenchmark(settings, DatasetBenchmark.find_inputs(settings, settings.datadir), replicas=1)
    generator = torch.Generator().manual_seed(0)
    few, more = (all_real(benchmark.synthetic_batch(size, generator), size) for size in (_FEW, 2 * _FEW))
    with own_randomness():
        model = benchmark.whole_model()
        trained = [each for each in model.parameters() if each.requires_grad]
        growth = _saved_values(model, more) - _saved_values(model, few)
        # The counter does not know the CPU's fused attention.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            benchmark.loss(model, few).backward()
        state: list[Tensor] = [*trained, *trained]  # AdamW's, without allocating it.
        if benchmark.overrides("build_optimizer"):
            optimizer = benchmark.build_optimizer(trained)
            optimizer.step()
            state = [value for each in optimizer.state.values() for value in each.values() if isinstance(value, Tensor)]
    sizes = (sum(map(torch.numel, tensors)) for tensors in (model.parameters(), trained, state))
    return _Measures(counter.get_total_flops() / _FEW, max(0, growth) / _FEW, *sizes)


def _saved_values(model: WholeModel, batch: Batch) -> int:
    """Count what autograd keeps for backward. The weights are among it, so only differences are meaningful."""
    saved: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes() // FP32
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        model(batch)
    return sum(saved.values())
