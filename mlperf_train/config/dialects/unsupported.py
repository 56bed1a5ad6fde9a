"""What others' configs ask for and we lack. Speed-ups get a note; what would change the training is refused."""

import re
from collections.abc import Iterable

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Translation, are_equal

# The names that ask for a feature unless they are off.
_LEFT_OUT = {
    "attention in FP8": r"FP8_DPA|NVTE_(FP8_DPA|DPA_FP8)\w+",
    "a change from FP4 to FP8 during the run": r"HEALING_\w+|\w+_HEALING",
    "FP8 and FP4 options": r"(?!NVTE_NVFP4_)(NVTE_\w*|NV)?FP[48]_\w+|PRE_QUANTIZED_MODEL|\w*LAYERS_\w*BF16",
    "NVIDIA's CUDA graphs (CUDA_GRAPHS=1 records whole steps)": r"(?!DEFAULT_)(\w+_CUDA_GRAPH\w*|CUDA_GRAPH_\w+)"
    r"|CG_WEIGHT_CACHING",
    "NVIDIA's overlap options": r"(MC_|MCORE_OPTIM_|NVTE_|DDP_)?(TP_(COMM_)?)?OVERLAP\w*|ALIGN_PARAM_GATHER"
    r"|DEFER_EMBEDDING_WGRAD_COMPUTE|WGRAD_DEFERRAL_LIMIT|BUCKET_SIZE|UB_SKIPMC|TE_UB_\w+|\w+_[DW]GRAD_SM"
    r"|(SYNC_)?BATCH_(P2P_)?COMM",
    "NVIDIA's kernels": r"NVTE_(FLASH|FUSED|NORM|FWD|BWD|RS|UB|TORCH)_\w+|USE_TE_OPS|FUSED_\w*QKV_ROPE|CE_FUSION_IMPL"
    r"|USE_FLASH_ATTENTION|ON_DEVICE_CLIP_GRAD|LORA_A2A|NEMO_LORA_\w+|GRAD(IENT)?_ACCUM\w*_FUSION",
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
_AS_IT_IS_HERE = {("FP4_RECIPE", "nvfp4"), ("FP8_HYBRID", "true"), ("FP8_HYBRID", "1")}

# The only value that each may have, and why.
_SHARED_FIXED = {
    "USE_SYNTHETIC_DATA SYNTH_DATA MOCK_DATASET": ("0", "a run reads real data, and `bench` times synthetic batches"),
    "TRAIN_ONLY": ("0", "a run always evaluates"),
    "INIT_GLOBAL_STEP START_STEPS": ("0", "a run starts at step 0"),
    "NPAR": ("1", "a run is one job"),
    "EXPERT_PARALLEL": ("1", "the model has no experts"),
    "LIMIT_TRAIN_BATCHES LIMIT_VAL_BATCHES": ("null", "batches are not cut off"),
}
_BY_THE_RULES = "the rules fix it"
_FIXED = {
    "resnet": {
        "BN_GROUP": ("1", "batch norm stays on each device"),
        "END_LEARNING_RATE": ("0.0001", _BY_THE_RULES),
    },
    "llama_lora": {
        "MAX_SEQLEN MAX_SEQ_LEN": ("8192", "the data gives the length of a row"),
        "LORA_R LORA_RANK": ("16", _BY_THE_RULES),
        "LORA_ALPHA": ("32", _BY_THE_RULES),
        "WD WEIGHT_DECAY": ("0.0001", _BY_THE_RULES),
        "MAX_GRAD_NORM": ("0.3", _BY_THE_RULES),
        "LR_SCHEDULER_TYPE": ("cosine", _BY_THE_RULES),
        "LORA_TARGET_MODULES": ("qkv_proj,o_proj", _BY_THE_RULES),
    },
    "llama31": {"MAX_SEQLEN": ("8192", "ours is SEQ_LENGTH")},
}


def is_lacking(family: str, name: str) -> bool:
    return name in _fixed(family) or bool(_feature(name))


def report_lacking(config: Translation, names: Iterable[str], meant: Iterable[str]) -> None:
    """`names` are none of ours. Of these, `meant` are known to be part of this config."""
    fixed = _fixed(config.family)
    for name in sorted(fixed.keys() & {*names} & {*meant}):
        value, reason = fixed[name]
        whole = name.startswith("LIMIT_") and config.get(name) == "1.0"  # Lightning's "all of them".
        off = value in ("0", "null") and not config.is_on(name)
        if config.get(name) and not (are_equal(config.get(name), value) or whole or off):
            raise InputError(f"{config.shown(name)} is not available, since {reason}: unset it, or set {name}={value}")
    if override := re.search(r"\b(model|trainer|optim|data)\.[\w.]+=\S+", config.get("EXTRA_ARGS")):
        raise InputError(f"{override[0]} in EXTRA_ARGS is NeMo's, and may change the training: export our setting")
    on = [name for name in sorted(names) if config.is_on(name)]
    asked = {name: _feature(name) for name in on if (name, config.get(name).lower()) not in _AS_IT_IS_HERE}
    for feature in _LEFT_OUT:
        if listed := [name for name in asked if asked[name] == feature]:
            config.notes.append(f"not available, and left out: {feature}: {', '.join(listed)}")


def _feature(name: str) -> str | None:
    return next((feature for feature, names in _LEFT_OUT.items() if re.fullmatch(names, name)), None)


def _fixed(family: str) -> dict[str, tuple[str, str]]:
    table = _SHARED_FIXED | _FIXED.get(family, {})
    return {name: entry for names, entry in table.items() for name in names.split()}
