"""LoRA's assumed inputs for `plan` and `bench`, and its small model for `doctor`."""

from dataclasses import replace
from pathlib import Path

from mlperf_train.benchmarks.llama_lora.benchmark import ADVICE, LlamaLoraBenchmark, LlamaLoraInputs
from mlperf_train.benchmarks.llama_lora.data import find_rows
from mlperf_train.benchmarks.llama_lora.settings import LlamaLoraSettings
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.checkpoint import find_llama
from mlperf_train.benchmarks.llm.estimator import SMALL_SHAPE, LlamaEstimator
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.data.split import Split
from mlperf_train.interface.estimator import TRANSFORMER_TOLERANCES, LocalInputs, SmallModel, size_only_splits
from mlperf_train.weights.checkpoint import Checkpoint

_MINI_SHAPE = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, tied_head=True)
_MINI_LENGTH = 256


class LlamaLoraEstimator(LlamaEstimator):
    small_model = SmallModel(
        {"LORA_DROPOUT": 0, "RECOMPUTE": 1},
        {"shape": SMALL_SHAPE, "length": 256},
        TRANSFORMER_TOLERANCES,
        compiled=("plain", "FP8_ACT"),
    )

    @staticmethod
    def assume(settings: LlamaLoraSettings, replicas: int, local_inputs: LocalInputs) -> LlamaLoraBenchmark:
        official = LlamaLoraBenchmark.official_traits
        name, shape, length = "70b", official["model"], official["row length"]
        if settings.mini:
            name, shape, length = LlamaLoraBenchmark.mini_traits["checkpoint"], _MINI_SHAPE, _MINI_LENGTH
        found = local_inputs.weights(lambda model: find_llama(model, ADVICE), name)
        checkpoint, shape = found or (Checkpoint(Path(settings.model), []), shape)
        splits = size_only_splits(official)
        if rows := local_inputs.data(find_rows):  # Memory depends on the row length, which Parquet footers give.
            train, evaluation, length = rows
            splits = Split(train), Split(evaluation)
        return LlamaLoraBenchmark(settings, LlamaLoraInputs(*splits, checkpoint, shape, length), replicas)

    def small_copy(self, alignment: int) -> LlamaBenchmark:
        shape, length = self._small_shape_and_length(alignment)
        settings = replace(self.benchmark.settings, minibs=1, mbs=1, lora_dropout=0.0, overwritten_num_layers=None)
        return self.benchmark.variant(settings, shape=shape, length=length, checkpoint=None)

    def whole_model_layers(self) -> int:
        return self.benchmark.inputs.shape.layers


ESTIMATOR = LlamaLoraEstimator
