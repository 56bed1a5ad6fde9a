"""The benchmark that a run would build, on inputs that are assumed where they are not at hand.

Its own code then gives the batch, the schedule, the tier and the log keys, so that `plan` cannot differ from `run`.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from huggingface_hub import try_to_load_from_cache

from mlperf_train.benchmark import Benchmark, Inputs
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError
from mlperf_train.planning.findings import Finding, error, warning
from mlperf_train.weights.checkpoint import Checkpoint

ShapeT = TypeVar("ShapeT")

_MINI_LORA_LENGTH = 256
_DIGITS = 1437, 360


@dataclass
class Assumed:
    benchmark: Benchmark[Any, Any] = field(init=False)
    guessed: bool = False  # The model's shape is not known, so nothing that rests on it may refuse the job.
    findings: list[Finding] = field(default_factory=list)


class _Count(Split):
    """A set of which only the size is known."""

    def __init__(self, count: int | range) -> None:
        self.shards, self.starts = [], np.array([0, count[len(count) // 2] if isinstance(count, range) else count])


def assume(settings: Any, replicas: int) -> Assumed:
    module = import_module(f"mlperf_train.benchmarks.{settings.family}.benchmark")
    assumed = Assumed()
    if not (settings.datadir.is_dir() if settings.datadir else settings.mini):
        state = f"={settings.datadir} is not a folder on this machine" if settings.datadir else " is not set"
        assumed.findings.append(warning("data", f"DATADIR{state}; the job needs it"))
    assumed.benchmark = module.BENCHMARK(settings, _INPUTS[settings.family](module, settings, assumed), replicas)
    return assumed


def _official_counts(traits: dict[str, Any]) -> tuple[Split, Split]:
    return _Count(traits["training samples"]), _Count(traits["evaluation samples"])


def _resnet(module: Any, settings: Any, assumed: Assumed) -> Inputs:
    traits = module.BENCHMARK.mini_traits if settings.mini else module.BENCHMARK.official_traits
    splits = map(_Count, _DIGITS) if settings.mini else _official_counts(traits)
    return module.ResNetInputs(*splits, [""] * traits["model"].classes)


def _bert(module: Any, settings: Any, assumed: Assumed) -> Inputs:
    from mlperf_train.benchmarks.bert.weights import find_weights

    official = module.BENCHMARK.official_traits
    traits = module.BENCHMARK.mini_traits if settings.mini else official
    weights = _weights(settings.model or traits["checkpoint"], traits["checkpoint"], find_weights, assumed)
    checkpoint, shape = weights or (Checkpoint(Path(settings.model or traits["checkpoint"]), []), traits["model"])
    _note_unset_model(settings, assumed)
    return module.BertInputs(*_official_counts(official), checkpoint, shape)


def _llama_lora(module: Any, settings: Any, assumed: Assumed) -> Inputs:
    from mlperf_train.benchmarks.llama_lora.data import find_rows
    from mlperf_train.benchmarks.llama_lora.weights import find_weights
    from mlperf_train.models.llama import LlamaShape

    official = module.BENCHMARK.official_traits
    name, shape, length = "70b", official["model"], official["row length"]
    if settings.mini:
        name, length = module.BENCHMARK.mini_traits["checkpoint"], _MINI_LORA_LENGTH
        shape = LlamaShape(30, 576, 9, 3, 64, 1536, 49152, tied_head=True)
    weights = _weights(settings.model, name, find_weights, assumed) if settings.model else None
    checkpoint, shape = weights or (Checkpoint(Path(settings.model), []), shape)
    _note_unset_model(settings, assumed)
    splits = _official_counts(official)
    if settings.datadir and settings.datadir.is_dir():  # Memory goes with the row length, which the footers give.
        try:
            train, evaluation, length = find_rows(settings.datadir)
            splits = Split(train), Split(evaluation)
        except InputError as fault:
            assumed.findings.append(warning("data", str(fault)))
    return module.LlamaLoraInputs(*splits, length=length, checkpoint=checkpoint, shape=shape)


def _note_unset_model(settings: Any, assumed: Assumed) -> None:
    if not settings.model:
        assumed.findings.append(warning("weights", "MODEL is not set; the job needs it"))


def _weights(
    model: str, usual_name: str, find: Callable[[str], tuple[Checkpoint, ShapeT]], assumed: Assumed
) -> tuple[Checkpoint, ShapeT] | None:
    """The headers of weights that are on this machine. A hub name is never passed on, since it would be fetched."""
    if Path(model).is_absolute() and (Path(model).exists() or Path(f"{model}.index").exists()):
        try:
            return find(model)
        except InputError as fault:
            assumed.findings.append(error("weights", str(fault)))
            return None
    with suppress(InputError, ValueError):
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            return find(str(Path(config).absolute().parent))
    if usual_name.lower() not in model.lower():
        assumed.guessed = True
        message = f"MODEL={model} is not on this machine, so this plan takes it for the benchmark's usual model"
        assumed.findings.append(warning("weights", message))
    return None


_INPUTS: dict[str, Callable[[Any, Any, Assumed], Inputs]] = {
    "resnet": _resnet,
    "bert": _bert,
    "llama_lora": _llama_lora,
}
