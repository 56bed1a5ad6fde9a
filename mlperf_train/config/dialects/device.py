"""Infer the device and the precision of a config that does not state them."""

import re

from mlperf_train.interface.dialect import Source, Translation

_GPU_IN_SYSTEM = (
    r"(?i)DGX|HGX|GPU|RTX|(?<![a-z])(G?[BH][1238]00|[AV]100|[AH]800|A[456]000)|(?-i:[AVBH][123]00|L40|MI[23]\d\d)"
    r"|(?<![a-wyz])(L4|T4|A[134]0G?)(?![a-wyz\d])|\dx\d+xtp\d"
)
# Only the configs of GPU systems set these, whatever the system is called.
_GPU_SIGNS = ("DGXSOCKETCORES", "DGXNSOCKET", "DGXHT", "NVTE_FUSED_ATTN", "KVSTORE")
_PRECISIONS = {"bfloat16": "bf16", "bf16-mixed": "bf16", "float32": "fp32", "32": "fp32", "32-true": "fp32"}
_IN_EVERY_RESOLVED_CONFIG = {"MINI", "TARGET", "SEED", "DEVICE", "COMPILE", "NUM_WORKERS", "SHARDING", "MLPERF_STATUS"}
_OFF_IN_OLDER_CONFIGS = ("PACKED_ROWS", "GRADIENT_REDUCTION", "FP8_HEAD", "FP8_ATTENTION", "FP4_STEPS")


def resolve_device_and_precision(config: Translation) -> None:
    _complete_older_resolved_config(config)
    config.texts["PRECISION"] = _PRECISIONS.get(config.get("PRECISION").lower(), config.get("PRECISION"))
    is_default = config.get("PRECISION") == config.get("DEFAULT_PRECISION") and config.source("PRECISION") < Source.SET
    if is_default and (config.is_on("FP8") or config.is_on("FP4")):  # On an accelerator, FP8 and FP4 need bf16.
        config.texts["PRECISION"] = ""
    if config.get("DEVICE").lower() in ("", "auto"):
        config.texts["DEVICE"] = _infer_device(config)


def _complete_older_resolved_config(config: Translation) -> None:
    """Fill in the settings that change results and that older resolved configs lack. Those runs used fp32 on a CPU."""
    source = config.source("MLPERF_STATUS")
    if not config.texts.keys() >= _IN_EVERY_RESOLVED_CONFIG or config.source("NUM_WORKERS") < source:
        return
    on_cpu = config.get("DEVICE").lower() == "cpu" and config.source("DEVICE") == source
    for name, value in {"PRECISION": "fp32" if on_cpu else "", **dict.fromkeys(_OFF_IN_OLDER_CONFIGS, "")}.items():
        if not config.get(name) or config.source(name) < source:
            config.texts[name] = value


def _infer_device(config: Translation) -> str:
    system = config.get("DGXSYSTEM")
    if "gaudi" in system.lower():
        return "hpu"
    signs = [config.qualifier(name, of="DGXSYSTEM") for name in _GPU_SIGNS]
    signs.append(config.get("GPUS_PER_NODE") if config.get("SIZE") or config.get("GBS") else "")
    names_gpu = re.search(_GPU_IN_SYSTEM, system) and "cpu" not in system.lower()
    return "cuda" if names_gpu or (any(signs) and not config.is_on("MINI")) else ""


def graphs_are_optional(config: Translation) -> bool:
    """Return whether CUDA_GRAPHS is a config's choice for its own device, rather than the user's request."""
    source = config.source("CUDA_GRAPHS")
    device_is_overridden = Source.FILE == source < config.source("DEVICE")
    return source < Source.SET and (config.is_on("DEFAULT_CUDA_GRAPHS") or device_is_overridden)
