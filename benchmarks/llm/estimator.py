"""The FLOPs and memory of the benchmarks that train a Llama."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.counts import llama_counts
from mlperf_train.benchmarks.llm.memory import llama_memory
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.data.loader import Batch
from mlperf_train.interface.estimator import Estimator
from mlperf_train.interface.memory import Memory, Precision
from mlperf_train.interface.step_counts import StepCounts
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.model_shard import Axis, ModelShard

SMALL_SHAPE = LlamaShape(layers=2, hidden=256, heads=2, kv_heads=1, head_size=128, intermediate=512, vocabulary=512)
_LARGEST_SHALLOW_VOCABULARY = 4096


class LlamaEstimator(Estimator[LlamaBenchmark]):
    @property
    def layers(self) -> int:
        return self.benchmark.spec.shape.layers

    def flops_per_sample(self, batches: Sequence[Batch]) -> float:
        return self.flops_at_depth(self.layers)

    def flops_at_depth(self, layers: int) -> float:
        """A frozen matrix needs no gradient of its own. Adapters add under 0.1% to 70B, and are left out."""
        spec = self.benchmark.spec
        shape, attention_width = spec.shape, spec.shape.qkv_sizes[0]
        block = shape.hidden * (sum(shape.qkv_sizes) + attention_width + 3 * shape.intermediate)
        weights = layers * block + shape.hidden * shape.vocabulary
        causal_attention = 6 * layers * attention_width * spec.length**2
        return (4 if spec.adapters else 6) * weights * spec.length + causal_attention

    def tokens_per_sample(self, batches: Sequence[Batch]) -> float:
        return self.benchmark.spec.length

    def memory(self, layout: Layout, precision: Precision) -> Memory:
        return llama_memory(self.benchmark.spec, self.benchmark.batching, precision, layout)

    def counts(self, layout: Layout, precision: Precision) -> StepCounts:
        benchmark = self.benchmark
        return llama_counts(benchmark.spec, benchmark.batching, precision, layout, self._gradient_bytes(precision))

    def trained_parameters(self) -> float:
        return sum(map(math.prod, self.benchmark.trained_shapes().values()))

    def memory_remedies(self) -> list[str]:
        remedies = ["keep fewer layers with OVERWRITTEN_NUM_LAYERS"]
        remedies += ["set RECOMPUTE=1"] * (not self.benchmark.spec.recompute)
        return remedies + ["lower MBS"] * (self.benchmark.batching.micro > 1)

    def check_shapes(self, layout: Layout, kernels: Kernels) -> None:
        shard = self.benchmark.with_overlap(ModelShard(Axis(layout.tp), Axis(layout.cp)), kernels)
        self.benchmark.spec.skeleton(kernels, torch.bfloat16, shard, range(1))

    def _small_shape_and_length(self, alignment: int) -> tuple[LlamaShape, int]:
        """Return the smallest sizes that the layout divides, even with TP_COMM_OVERLAP."""
        settings = self.benchmark.settings
        tp, cp = settings.tp, settings.cp
        stages = settings.pp * (settings.interleaved_pipeline if settings.pp > 1 else 1)
        sizes = {"layers": max(2, stages), "heads": 2 * tp * cp, "kv_heads": tp, "intermediate": 256 * tp}
        return replace(SMALL_SHAPE, **sizes), 4 * cp * math.lcm(tp, alignment, 16)

    def shallow_copy(self, settings: Any) -> LlamaBenchmark:
        """Return a model of one layer, with the sizes of one TP shard."""
        shape, ranks = self.benchmark.spec.shape, self.benchmark.settings.tp
        sizes = {name: getattr(shape, name) // ranks for name in ("heads", "kv_heads", "intermediate")}
        shape = replace(shape, layers=1, vocabulary=min(shape.vocabulary, _LARGEST_SHALLOW_VOCABULARY), **sizes)
        return self.benchmark.variant(replace(settings, overwritten_num_layers=1), shape=shape)
