"""The base class of the benchmarks that train a Llama."""

from abc import abstractmethod

import numpy as np
import torch
from torch import nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.llm.checkpoint import has_fused_qkv
from mlperf_train.benchmarks.llm.slices import model_slices
from mlperf_train.benchmarks.llm.stage import LlamaStage
from mlperf_train.benchmarks.llm.weights import LlamaSpec, StartingWeights
from mlperf_train.data.loader import Batch
from mlperf_train.errors import InputError
from mlperf_train.interface.benchmark import InputsT
from mlperf_train.interface.splittable import Splittable, Stage
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.mesh import Mesh
from mlperf_train.parallel.model_shard import ModelShard
from mlperf_train.parallel.overlap import overlapped
from mlperf_train.settings import SettingsT
from mlperf_train.weights.checkpoint import Shapes
from mlperf_train.weights.slices import whole_shapes


class LlamaBenchmark(Splittable[SettingsT, InputsT]):
    """A batch has "tokens" and "labels". The loss and the metric give equal weight to every row that has labels."""

    @property
    @abstractmethod
    def spec(self) -> LlamaSpec: ...

    def layout_errors(self, layout: Layout) -> list[str]:
        spec, shape = self.spec, self.spec.shape
        sizes = shape.layers, shape.heads, shape.kv_heads, shape.intermediate, spec.length
        errors = layout.layout_errors(*sizes, self.batching.accumulation)
        if shape.tied_head and layout.pp > 1 and not spec.adapters:
            errors.append(f"PP={layout.pp} cannot train a model whose head is tied to its embedding")
        return errors

    def stages(self, mesh: Mesh, backend: Backend) -> list[Stage]:
        spec, kernels, shard = self.spec, backend.kernels, self.with_overlap(mesh.model_shard, backend.kernels)
        own = mesh.layout.stages(spec.shape.layers)[mesh.pipeline.index :: mesh.layout.pp]
        weights = StartingWeights(spec, mesh.readers)
        return [LlamaStage(spec.skeleton(kernels, backend.compute_dtype, shard, layers), weights) for layers in own]

    def with_overlap(self, shard: ModelShard, kernels: Kernels) -> ModelShard:
        """Apply TP_COMM_OVERLAP, if the settings ask for it and the shard has collectives."""
        if not self.settings.tp_comm_overlap or shard.tp.size * shard.cp.size == 1:
            return shard
        shape, matmuls = self.spec.shape, kernels.matmuls
        limits = matmuls.alignment, matmuls.traceable, bool(matmuls.attention_precision)
        return overlapped(shard, shape.heads, shape.kv_heads, self.spec.length, *limits)

    def trained_shapes(self) -> Shapes:
        return whole_shapes(each for each in self.spec.whole() if each.parameter.requires_grad)

    def verify_weights(self) -> None:
        if checkpoint := self.spec.checkpoint:
            slices = model_slices(self.spec.skeleton(Kernels(), torch.float32), has_fused_qkv(checkpoint))
            checkpoint.load_parts(part for each in slices for part in each.parts() if part.name in checkpoint.shapes)

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        kernels.matmuls.require_aligned(self.spec.length // self.settings.cp, "a row's length, after CP has split it,")

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        tokens = torch.randint(self.spec.shape.vocabulary, (size, self.spec.length), generator=generator)
        return {"tokens": tokens, "labels": tokens}

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, LlamaStage)
        return [*model.blocks, model.llama.token_losses]


def check_tokens(tokens: np.ndarray, vocabulary: int, origin: str) -> None:
    lowest, highest = int(tokens.min()), int(tokens.max())
    if lowest < 0 or highest >= vocabulary:
        raise InputError(
            f"{origin} has tokens from {lowest} to {highest}, and only 0 to {vocabulary - 1} fit. "
            "Was it made with another model's tokenizer?"
        )
