"""Translate other trainers' names into our settings, by the shared rules below and the benchmark's own `Dialect`."""

import re
from collections.abc import Mapping

from mlperf_train.config.dialects.device import resolve_device_and_precision
from mlperf_train.config.registry import dialect_of, families, settings_class
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Source, Translation
from mlperf_train.settings import FP8_RECIPES

# MLCommons' reference uses these names, and every benchmark accepts them.
_COUNT_SPELLINGS = {"NNODES": "DGXNNODES", "GPUS_PER_NODE": "DGXNGPU"}
_SHARED_SPELLINGS = _COUNT_SPELLINGS | {"MAX_LR": "LR", "LEARNING_RATE": "LR"}
_GLOBAL_BATCH_NAMES = ("GBS", "GLOBAL_BATCH_SIZE")
SHARED_NAMES = _SHARED_SPELLINGS | dict.fromkeys(_GLOBAL_BATCH_NAMES, "BATCHSIZE")


def benchmarks_suggested_by(variables: Mapping[str, str]) -> list[str]:
    """Return the benchmarks that a config may belong to. Unlike ours, other trainers' configs export no BENCHMARK."""
    dialects = {family: dialect_of(family) for family in families()}
    sure = [name for name, each in dialects.items() if each.sure_signs and all(map(variables.get, each.sure_signs))]
    return sure or [name for name, each in dialects.items() if any(map(variables.get, each.signs))]


def spellings(family: str) -> dict[str, str]:
    """Return a map from other trainers' names to our settings."""
    return {**_SHARED_SPELLINGS, **dialect_of(family).spellings}


def translated_names(family: str) -> list[str]:
    """Return every name that `translate` reads in place of a setting."""
    return [*spellings(family), *_GLOBAL_BATCH_NAMES, *dialect_of(family).reads]


def translate(config: Translation) -> None:
    """Rewrite `config` in terms of our settings. The order matters: a rule reads what earlier rules have set."""
    dialect = dialect_of(config.family)
    _drop_other_programs_names(config)
    for theirs, ours in spellings(config.family).items():
        config.respell(theirs, ours)
    _launch_defaults(config)
    for rule in dialect.rules:
        rule(config)
    _fp8_recipe(config)
    config.respell("GLOBAL_BATCH_SIZE", "GBS")
    for rule in (*dialect.before_global_batch, _divide_global_batch, *dialect.after_global_batch):
        rule(config)
    resolve_device_and_precision(config)


def _drop_other_programs_names(config: Translation) -> None:
    """Other programs export some of the reference's names too, so those count only beside more of its names."""
    if config.source("SIZE") == Source.ENVIRONMENT and not re.fullmatch(r"(?i)\d+b", config.get("SIZE")):
        config.texts.pop("SIZE", None)
    if config.get("TENSOR_PARALLEL_SIZE") == "0":  # In the reference, 0 selects the default.
        del config.texts["TENSOR_PARALLEL_SIZE"]
    if any(config.get(name) and config.source(name) == Source.ENVIRONMENT for name in (*_GLOBAL_BATCH_NAMES, "SIZE")):
        return
    trusted = dialect_of(config.family).trusts_exported_counts
    for theirs, ours in _COUNT_SPELLINGS.items():
        if config.source(theirs) > Source.ENVIRONMENT or (trusted and not config.get(ours)):
            continue
        if config.source(ours) == Source.ENVIRONMENT and config.get(theirs) not in ("", config.get(ours) or "1"):
            config.notes.append(f"the exported {config.shown(theirs)} is ignored; our setting is {ours}")
        config.texts.pop(theirs, None)


def _launch_defaults(config: Translation) -> None:
    """Fill in what NVIDIA's run.sub would. NVIDIA's configs for nodes of eight GPUs may omit DGXNGPU."""
    if not config.get("SEED"):
        config.texts["SEED"] = config.get("SEED_BASE")
    if not config.get("DGXNGPU") and re.search(r"_\d+x8x\d", config.get("DGXSYSTEM")):
        config.texts["DGXNGPU"] = "8"


def _fp8_recipe(config: Translation) -> None:
    if config.get("FP8_RECIPE").lower() == "tensorwise":
        config.texts["FP8_RECIPE"] = "current"
    if not config.is_on("FP8") and config.get("FP8_RECIPE").lower() not in FP8_RECIPES:
        config.texts["FP8_RECIPE"] = ""


def _divide_global_batch(config: Translation) -> None:
    if not config.get("GBS"):
        return
    ours = "MINIBS" if "MINIBS" in settings_class(config.family).names() else "BATCHSIZE"
    if config.overrides(ours, "GBS"):
        config.superseded.append("GLOBAL_BATCH_SIZE")  # GBS may have been copied from it.
        return
    per_replica, rest = divmod(config.count("GBS"), replicas := config.replicas())
    if rest:
        raise InputError(f"{config.shown('GBS')} is not a multiple of the {replicas} data-parallel replicas")
    config.derive(ours, str(per_replica), "GBS")
