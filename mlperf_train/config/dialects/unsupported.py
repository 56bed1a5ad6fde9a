"""Report unsupported options. A speed-up gets a note, and an option that would change the training is an error."""

import re
from collections.abc import Iterable
from functools import cache

from mlperf_train.config.registry import dialect_of, families
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Translation, are_equal

_KERNELS = "NVIDIA's kernels"
# FP8_DPA is not a spelling of FP8_ATTENTION: configs that set it must still run without Transformer Engine.
_ATTENTION = "NVIDIA's switches for attention in FP8 (set FP8_ATTENTION=1)"
# Maps each unsupported feature to the names that turn it on.
_FEATURES = {
    _ATTENTION: r"FP8_DPA|NVTE_(FP8_DPA|DPA_FP8)\w+",
    "NVIDIA's options for the change from FP4 to FP8 (set FP4_STEPS and FP8_RECIPE)": r"HEALING_\w+|\w+_HEALING",
    "FP8 and FP4 options": r"(?!NVTE_NVFP4_)(NVTE_\w*|NV)?FP[48]_\w+|PRE_QUANTIZED_MODEL|\w*LAYERS_\w*BF16",
    "NVIDIA's CUDA graphs (CUDA_GRAPHS=1 records whole steps)": r"(?!DEFAULT_)(\w+_CUDA_GRAPH\w*|CUDA_GRAPH_\w+)"
    r"|CG_WEIGHT_CACHING",
    "NVIDIA's overlap options": r"(MC_|MCORE_OPTIM_|NVTE_|DDP_)?(TP_(COMM_)?)?OVERLAP\w*|ALIGN_PARAM_GATHER"
    r"|DEFER_EMBEDDING_WGRAD_COMPUTE|WGRAD_DEFERRAL_LIMIT|BUCKET_SIZE|UB_SKIPMC|TE_UB_\w+|\w+_[DW]GRAD_SM"
    r"|(SYNC_)?BATCH_(P2P_)?COMM",
    _KERNELS: r"NVTE_(FLASH|FUSED|NORM|FWD|BWD|RS|UB|TORCH)_\w+|USE_TE_OPS|FUSED_\w*QKV_ROPE|CE_FUSION_IMPL"
    r"|USE_FLASH_ATTENTION|ON_DEVICE_CLIP_GRAD|GRAD(IENT)?_ACCUM\w*_FUSION",
    "NVIDIA's network tuning": r"(USE_)?SHARP|USE_NVSHMEM|NCCL_CFG_PATH",
    "MXNet, Horovod and DALI": r"(MXNET|HOROVOD|DALI)_(?!VERSION|BUILD|URL)\w+|KVSTORE|INPUT_BATCH_MULTIPLIER",
    "clock and power control": r"VBOOST_VALUE|MAXQ_CLK|MINEDP_CLK|SUSTAINED_TRAINING_TIME",
    "steps of NVIDIA's run.sub": r"NCCL_TEST|VERIFY_MOUNTS|NVTX_FLAG|SLOW_DATADIR|DROPCACHE_CMD|BINDCMD",
    "fp16 with loss scaling": r"INIT_LOSS_SCALE",
    "a limit in samples (MAX_STEPS ends a run)": r"MAX_SAMPLES_TERMINATION",
    "NVIDIA's mounts (set DATADIR and MODEL)": r"DATADIR_PHASE2\w*|CHECKPOINTDIR_PHASE1|LOAD_CHECKPOINT(S_PATH)?",
    "NeMo's memory options (set SHARDING or RECOMPUTE)": r"FSDP|ACT_CKPT_\w+|(DROPOUT_)?RECOMPUTE_\w+|CPU_OFFLOADING\w*"
    r"|DROPOUT_RECOMPUTE|USE_DISTRIBUTED_OPTIMIZER",
    "NeMo's own options": r"EXTRA_ARGS|LIMIT_TEST_BATCHES|WARMUP_VALIDATION_STEPS|GC_(TRAIN|VALID)|ASYM_PP_\w+"
    r"|LEGACY_DATASET|CP_EVAL|NO_CKPT|RESET_FP8_STATS_AFTER_WARMUP|RUN_WARMUP_ON_SYNTH_DATA",
}
_SAME_AS_OURS = {("FP4_RECIPE", "nvfp4"), ("FP8_HYBRID", "true"), ("FP8_HYBRID", "1")}

# Maps space-separated names to the only value that they may have, and the reason.
_SHARED_FIXED = {
    "USE_SYNTHETIC_DATA SYNTH_DATA MOCK_DATASET": ("0", "a run reads real data, and `bench` times synthetic batches"),
    "TRAIN_ONLY": ("0", "a run always evaluates"),
    "INIT_GLOBAL_STEP START_STEPS": ("0", "a run starts at step 0"),
    "NPAR": ("1", "a run is one job"),
    "EXPERT_PARALLEL": ("1", "the model has no experts"),
    "LIMIT_TRAIN_BATCHES LIMIT_VAL_BATCHES": ("null", "batches are not cut off"),
}


def is_unsupported(family: str, name: str) -> bool:
    return name in _fixed(family) or bool(_feature(name))


def report_unsupported(config: Translation, names: Iterable[str], in_config: Iterable[str]) -> None:
    """Check `names`, which are not ours. Only those `in_config` must have their fixed value."""
    fixed = _fixed(config.family)
    for name in sorted(fixed.keys() & {*names} & {*in_config}):
        value, reason = fixed[name]
        whole = name.startswith("LIMIT_") and config.get(name) == "1.0"  # In Lightning, 1.0 means all batches.
        off = value in ("0", "null") and not config.is_on(name)
        if config.get(name) and not (are_equal(config.get(name), value) or whole or off):
            raise InputError(f"{config.shown(name)} is not available, since {reason}: unset it, or set {name}={value}")
    if override := re.search(r"\b(model|trainer|optim|data)\.[\w.]+=\S+", config.get("EXTRA_ARGS")):
        raise InputError(f"{override[0]} in EXTRA_ARGS is for NeMo and may change the training: export our setting")
    on = [name for name in sorted(names) if config.is_on(name) and not _is_served(config, name)]
    asked = {name: _feature(name) for name in on if (name, config.get(name).lower()) not in _SAME_AS_OURS}
    for feature in _FEATURES:
        if listed := [name for name in asked if asked[name] == feature]:
            config.notes.append(f"not available, and left out: {feature}: {', '.join(listed)}")


def _is_served(config: Translation, name: str) -> bool:
    """Return whether one of our settings does what `name` asks for."""
    if name in ("FP8_DPA", "NVTE_FP8_DPA_BWD"):
        return config.is_on("FP8_ATTENTION")
    return name in config.respelled.values()


@cache
def _features() -> dict[str, str]:
    switches = [pattern for family in families() for pattern in dialect_of(family).kernel_switches]
    return _FEATURES | {_KERNELS: "|".join([_FEATURES[_KERNELS], *switches])}


def _feature(name: str) -> str | None:
    return next((feature for feature, names in _features().items() if re.fullmatch(names, name)), None)


def _fixed(family: str) -> dict[str, tuple[str, str]]:
    table = {**_SHARED_FIXED, **dialect_of(family).fixed}
    return {name: entry for names, entry in table.items() for name in names.split()}
