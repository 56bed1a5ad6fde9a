"""Llama 3.1 for `plan` and `bench`."""

from dataclasses import replace
from pathlib import Path

from mlperf_train.benchmarks.llama31.benchmark import Llama31Benchmark, Llama31Inputs
from mlperf_train.benchmarks.llama31.settings import SIZES, Llama31Settings
from mlperf_train.benchmarks.llama31.shape import find_start, llama31_shape
from mlperf_train.llama_outline import LlamaOutline
from mlperf_train.models.llama import LlamaShape
from mlperf_train.outline import AtHand, Counted
from mlperf_train.weights.checkpoint import Checkpoint


class Llama31Outline(LlamaOutline):
    @staticmethod
    def assume(settings: Llama31Settings, replicas: int, at_hand: AtHand) -> Llama31Benchmark:
        start: tuple[Checkpoint | None, LlamaShape] = None, llama31_shape(settings.sizes)
        if settings.model or settings.sizes == SIZES["405b"]:
            found = at_hand.weights(lambda model: find_start(replace(settings, model=model)), settings.model_size)
            start = found or (Checkpoint(Path(settings.model), []), start[1])
        inputs = Llama31Inputs(Counted(1), Counted(settings.evaluation_samples), [], *start)
        benchmark = Llama31Benchmark(settings, inputs, replicas)
        return benchmark.variant(train=Counted(benchmark.rules_traits()["training samples"]))

    @property
    def whole_depth(self) -> int:
        return SIZES[self.benchmark.settings.model_size]["layers"]


OUTLINE = Llama31Outline
