"""Configs written for other trainers: their names become ours, and what they ask for in vain is named."""

from collections.abc import Mapping

from mlperf_train.config.dialects import device, intel, nvidia, reference
from mlperf_train.interface.dialect import Translation

# Variables that, among the configs of others, only one benchmark's export.
_SIGNS = {
    "resnet": ("LARSETA", "LRSCHED", "EVAL_OFFSET", "EVAL_PERIOD", "LARS_DECAY_EPOCHS"),
    "bert": ("OPT_LAMB_BETA_1", "EVAL_ITER_SAMPLES", "MAX_SAMPLES_TERMINATION"),
    "llama_lora": ("MBS", "TP", "SKIP_EVALS"),
    "llama31": ("MODEL_SIZE",),
}


def benchmarks_suggested_by(variables: Mapping[str, str]) -> list[str]:
    """Others' configs do not name their benchmark. Ours export BENCHMARK."""
    if variables.get("SIZE") and variables.get("GBS"):  # MLCommons' reference, which has LoRA's MBS too.
        return ["llama31"]
    return [family for family, signs in _SIGNS.items() if any(map(variables.get, signs))]


def spellings(family: str) -> dict[str, str]:
    """Others' names for our settings."""
    own = (dialect.SPELLINGS.get(family, {}) for dialect in (nvidia, reference, intel))
    return reference.SHARED_SPELLINGS | {theirs: ours for table in own for theirs, ours in table.items()}


def translated_names(family: str) -> list[str]:
    read = [name for dialect in (nvidia, reference, intel) for name in dialect.READ.get(family, [])]
    return [*spellings(family), *reference.SHARED_READ, *read]


def translate(config: Translation, settings: list[str]) -> None:
    """Bring `config` under the names in `settings`."""
    reference.drop_site_names(config)
    for theirs, ours in spellings(config.family).items():
        config.respell(theirs, ours)
    intel.translate(config)
    nvidia.translate(config)
    reference.translate(config, settings)
    device.translate(config)
