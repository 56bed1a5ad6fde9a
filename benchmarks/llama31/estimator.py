"""Llama 3.1's assumed inputs for `plan` and `bench`, and its small model for `doctor`."""

from dataclasses import replace
from pathlib import Path

from mlperf_train.benchmarks.llama31.benchmark import Llama31Benchmark, Llama31Inputs
from mlperf_train.benchmarks.llama31.settings import SIZES, Llama31Settings
from mlperf_train.benchmarks.llama31.shape import find_start, llama31_shape
from mlperf_train.benchmarks.llm.benchmark import LlamaBenchmark
from mlperf_train.benchmarks.llm.estimator import SMALL_SHAPE, LlamaEstimator
from mlperf_train.benchmarks.llm.model import LlamaShape
from mlperf_train.interface.estimator import TRANSFORMER_TOLERANCES, LocalInputs, SizeOnlySplit, SmallModel
from mlperf_train.weights.checkpoint import Checkpoint


class Llama31Estimator(LlamaEstimator):
    small_model = SmallModel(
        {"MINIBS": 1, "SEQ_LENGTH": 256},
        {"shape": SMALL_SHAPE},
        TRANSFORMER_TOLERANCES,
        compiled=("FP8 torch", "FP8 te current"),
        optimizer="AdamW",
        checks_steps=True,
    )

    @staticmethod
    def assume(settings: Llama31Settings, replicas: int, local_inputs: LocalInputs) -> Llama31Benchmark:
        start: tuple[Checkpoint | None, LlamaShape] = None, llama31_shape(settings.sizes)
        if settings.model or settings.sizes == SIZES["405b"]:
            found = local_inputs.weights(lambda model: find_start(replace(settings, model=model)), settings.model_size)
            start = found or (Checkpoint(Path(settings.model), []), start[1])
        inputs = Llama31Inputs(SizeOnlySplit(1), SizeOnlySplit(settings.evaluation_samples), *start, [])
        benchmark = Llama31Benchmark(settings, inputs, replicas)
        return benchmark.variant(train=SizeOnlySplit(benchmark.rules_traits()["training samples"]))

    def small_copy(self, alignment: int) -> LlamaBenchmark:
        shape, length = self._small_shape_and_length(alignment)
        settings = replace(self.benchmark.settings, minibs=1, mbs=1, seq_length=length)
        return self.benchmark.variant(settings, shape=shape, checkpoint=None)

    def whole_model_layers(self) -> int:
        return SIZES[self.benchmark.settings.model_size]["layers"]


ESTIMATOR = Llama31Estimator
