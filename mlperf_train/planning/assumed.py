"""The benchmark that a run would build, on inputs that are assumed where they are not at hand.

Its own code then gives the batch, the schedule, the tier and the log keys, so that `plan` cannot differ from `run`.
Each benchmark is imported only when it is asked for, since its data readers take long to load.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import try_to_load_from_cache

from mlperf_train.benchmark import Benchmark
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError
from mlperf_train.models.llama import LlamaShape
from mlperf_train.planning.findings import Finding, error, warning
from mlperf_train.weights.checkpoint import Checkpoint

FoundT = TypeVar("FoundT")

_DIGITS = 1437, 360
_MINI_LORA_SHAPE = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, tied_head=True)
_MINI_LORA_LENGTH = 256


class _Count(Split):
    """A set of which only the size is known."""

    def __init__(self, count: int | range) -> None:
        self.shards, self.starts = [], np.array([0, count[len(count) // 2] if isinstance(count, range) else count])


def _counts(traits: dict[str, Any]) -> tuple[Split, Split]:
    return _Count(traits["training samples"]), _Count(traits["evaluation samples"])


class Assumed:
    def __init__(self, settings: Any, replicas: int) -> None:
        self._settings, self._replicas = settings, replicas
        self.findings: list[Finding] = []
        self.guessed = False  # The model's shape is not known, so nothing that rests on it may refuse the job.
        if not (settings.datadir.is_dir() if settings.datadir else settings.mini):
            state = f"={settings.datadir} is not a folder on this machine" if settings.datadir else " is not set"
            self.findings.append(warning("data", f"DATADIR{state}; the job needs it"))
        builders = {"resnet": self._resnet, "bert": self._bert, "llama_lora": self._lora, "llama31": self._llama31}
        self.benchmark: Benchmark[Any, Any] = builders[settings.family]()

    def _resnet(self) -> Benchmark[Any, Any]:
        from mlperf_train.benchmarks.resnet.benchmark import BENCHMARK, ResNetInputs

        traits = BENCHMARK.mini_traits if self._settings.mini else BENCHMARK.official_traits
        train, evaluation = map(_Count, _DIGITS) if self._settings.mini else _counts(traits)
        inputs = ResNetInputs(train, evaluation, [""] * traits["model"].classes)
        return BENCHMARK(self._settings, inputs, self._replicas)

    def _bert(self) -> Benchmark[Any, Any]:
        from mlperf_train.benchmarks.bert.benchmark import BENCHMARK, BertInputs
        from mlperf_train.benchmarks.bert.mini import LONGEST
        from mlperf_train.benchmarks.bert.weights import find_weights

        traits = BENCHMARK.mini_traits if self._settings.mini else BENCHMARK.official_traits
        usual = Checkpoint(Path(self._settings.model or traits["checkpoint"]), []), traits["model"]
        checkpoint, shape = self._weights(find_weights, traits["checkpoint"]) or usual
        longest = min(LONGEST, shape.positions) if self._settings.mini and not self._settings.datadir else None
        inputs = BertInputs(*_counts(BENCHMARK.official_traits), checkpoint, shape, longest)
        return BENCHMARK(self._settings, inputs, self._replicas)

    def _lora(self) -> Benchmark[Any, Any]:
        from mlperf_train.benchmarks.llama_lora.benchmark import BENCHMARK, LlamaLoraInputs
        from mlperf_train.benchmarks.llama_lora.data import find_rows
        from mlperf_train.benchmarks.llama_lora.weights import find_weights

        settings, official = self._settings, BENCHMARK.official_traits
        name, shape, length = "70b", official["model"], official["row length"]
        if settings.mini:
            name, shape, length = BENCHMARK.mini_traits["checkpoint"], _MINI_LORA_SHAPE, _MINI_LORA_LENGTH
        weights = self._weights(find_weights, name) or (Checkpoint(Path(settings.model), []), shape)
        splits = _counts(official)
        if settings.datadir and settings.datadir.is_dir():  # Memory goes with the row length, which the footers give.
            try:
                train, evaluation, length = find_rows(settings.datadir)
                splits = Split(train), Split(evaluation)
            except InputError as fault:
                self.findings.append(warning("data", str(fault)))
        return BENCHMARK(settings, LlamaLoraInputs(*splits, length, *weights), self._replicas)

    def _llama31(self) -> Benchmark[Any, Any]:
        from mlperf_train.benchmarks.llama31.benchmark import BENCHMARK, Llama31Inputs
        from mlperf_train.benchmarks.llama31.settings import SIZES
        from mlperf_train.benchmarks.llama31.shape import find_start, llama31_shape

        settings = self._settings
        start: tuple[Checkpoint | None, LlamaShape] = None, llama31_shape(settings.sizes)
        if settings.model or settings.sizes == SIZES["405b"]:
            found = self._weights(lambda model: find_start(replace(settings, model=model)), settings.model_size)
            start = found or (Checkpoint(Path(settings.model), []), start[1])
        inputs = Llama31Inputs(_Count(1), _Count(settings.evaluation_samples), [], *start)
        official = BENCHMARK(settings, inputs, self._replicas).rules_traits()
        return BENCHMARK(settings, replace(inputs, train=_Count(official["training samples"])), self._replicas)

    def _weights(self, find: Callable[[str], FoundT], usual_name: str) -> FoundT | None:
        """The headers of weights that are on this machine. `find` never gets a hub name, which it would download."""
        model = self._settings.model
        if not model:
            self.findings.append(warning("weights", "MODEL is not set; the job needs it"))
            return None
        if Path(model).exists() or Path(f"{model}.index").exists():
            try:
                return find(model)
            except InputError as fault:
                self.findings.append(error("weights", str(fault)))
                return None
        with suppress(InputError, ValueError):
            if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return find(str(Path(config).absolute().parent))
        self.guessed = usual_name.lower() not in model.lower()
        if self.guessed or not self._settings.mini:
            message = f"MODEL={model} is not on this machine, so this plan takes it for the benchmark's usual model"
            self.findings.append(warning("weights", message))
        return None
