"""A Llama, or one rank's part of it, behind the interface that the steppers use."""

from torch import Tensor, nn

from mlperf_train.benchmarks.llm.model import Linear, Llama, has_labels
from mlperf_train.benchmarks.llm.slices import model_slices
from mlperf_train.benchmarks.llm.weights import StartingWeights
from mlperf_train.data.loader import Batch
from mlperf_train.interface.splittable import Stage
from mlperf_train.ops.matmuls import Matmul
from mlperf_train.weights.slices import ParameterSlices


class LlamaStage(Stage):
    def __init__(self, llama: Llama, weights: StartingWeights) -> None:
        super().__init__()
        self.llama, self._weights, self.is_last = llama, weights, llama.is_last

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.llama.blocks)

    def load_order(self) -> list[nn.Module]:
        llama = self.llama
        return list(filter(None, (llama.embedding, *llama.blocks, llama.norm, llama.head)))

    def load(self, module: nn.Module, compact: bool) -> None:
        self._weights.load(self.llama, module, compact)

    def parameter_slices(self) -> list[ParameterSlices]:
        return model_slices(self.llama)

    def matmuls(self) -> dict[Tensor, Matmul]:
        return {layer.weight: layer.matmul for layer in self.llama.modules() if isinstance(layer, Linear)}

    def input_shape(self, batch: Batch) -> tuple[int, int]:
        shard = self.llama.shard
        return batch["tokens"].numel() // (shard.tp.size * shard.cp.size), self.llama.shape.hidden

    def forward(self, batch: Batch, x: Tensor | None = None) -> tuple[Tensor, ...]:
        output, row_losses = self.llama(batch["tokens"], batch["labels"], x)
        if not self.is_last:
            return (output,)
        shard = self.llama.shard
        counts_rows = shard.tp.index == shard.cp.index == 0  # All shards see every row, so only one may count it.
        return output, row_losses, has_labels(batch["labels"]) & counts_rows
