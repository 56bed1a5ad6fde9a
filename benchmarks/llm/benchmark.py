"""What the benchmarks that train a Llama share. These are the ones whose model can be split or sharded."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from mlperf_train.backends.base import Backend
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL, Llama
from mlperf_train.benchmarks.llm.slices import place
from mlperf_train.benchmarks.llm.weights import LlamaSpec, StartingWeights, trained_tensors
from mlperf_train.data.loader import Batch
from mlperf_train.interface.benchmark import Benchmark, InputsT
from mlperf_train.ops.kernels import Kernels
from mlperf_train.parallel.layout import Layout
from mlperf_train.settings import SettingsT


class LlamaBenchmark(Benchmark[SettingsT, InputsT]):
    """A batch has "tokens" and "labels". The loss and the metric weigh every row that has labels the same."""

    @property
    @abstractmethod
    def spec(self) -> LlamaSpec: ...

    @abstractmethod
    def write_weights(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        """The trained tensors, whole and one at a time, under their Hugging Face names."""

    def layout_errors(self, layout: Layout) -> list[str]:
        spec, shape = self.spec, self.spec.shape
        sizes = shape.layers, shape.heads, shape.kv_heads, shape.intermediate, spec.length
        layout_errors = layout.layout_errors(*sizes, self.batching.accumulation)
        if shape.tied_head and layout.pp > 1 and not spec.adapters:
            layout_errors.append(f"PP={layout.pp} cannot train a model whose head is tied to its embedding")
        return layout_errors

    def verify_weights(self) -> None:
        if checkpoint := self.spec.checkpoint:
            placed = self.spec.place(self.spec.skeleton(Kernels(), torch.float32))
            checkpoint.load_parts(part for each in placed for part in each.parts() if part.name in checkpoint.shapes)

    def adapt_to_kernels(self, kernels: Kernels) -> None:
        kernels.matmuls.require_aligned(self.spec.length // self.settings.cp, "a row's length, after CP has split it,")

    def synthetic_batch(self, size: int, generator: torch.Generator) -> Batch:
        tokens = torch.randint(self.spec.shape.vocabulary, (size, self.spec.length), generator=generator)
        return {"tokens": tokens, "labels": tokens}

    def build_model(self, backend: Backend) -> nn.Module:
        model = self.spec.skeleton(backend.kernels, backend.compute_dtype)
        StartingWeights(self.spec).load(model, backend.device, compact=True)
        return model

    def compile_regions(self, model: nn.Module) -> list[nn.Module]:
        assert isinstance(model, Llama)
        return [*model.blocks, model.token_losses]

    def labelled(self, batch: Batch) -> Tensor:
        """Which rows have something to predict. No position predicts a row's first label."""
        return (batch["labels"][:, 1:] != IGNORED_LABEL).any(1)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch["tokens"], batch["labels"])[0]

    def evaluate(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return model(batch["tokens"], batch["labels"])[1], self.labelled(batch)

    def save(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Llama)
        self.write_weights(trained_tensors(place(model)), folder)
