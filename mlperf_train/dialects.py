"""Configs written for NVIDIA's submissions: their names become ours, and what they ask for in vain is named."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from mlperf_train.errors import InputError
from mlperf_train.settings import FP8_RECIPES

_LAYOUT_SPELLINGS = {
    "TENSOR_MODEL_PARALLEL": "TP",
    "PIPELINE_MODEL_PARALLEL": "PP",
    "CONTEXT_PARALLEL": "CP",
    "MICRO_BATCH_SIZE": "MBS",
}
_SPELLINGS = {
    "bert": {"TARGET_MLM_ACCURACY": "TARGET"},
    "llama_lora": _LAYOUT_SPELLINGS,
    "llama31": _LAYOUT_SPELLINGS | {"TARGET_LOG_PPL": "TARGET"},
}
# The other names that the rules below read.
_READ = {
    "bert": ["PACKING_FACTOR", "EXTRA_PARAMS", "WARMUP_PROPORTION", "EVAL_ITER_START_SAMPLES", "PHASE"],
    "llama_lora": ["SP", "SEQ_PARALLEL", "WARMUP", "WARMUP_RATIO", "LOAD_CKPT", "FP8_ACTIVATION"],
    "llama31": ["SP", "SEQ_PARALLEL", "USE_DIST_OPTIMIZER"],
}
# Variables that, among the configs of NVIDIA's submissions, only one benchmark's export.
_SIGNS = {
    "resnet": ("LARSETA", "LRSCHED", "EVAL_OFFSET", "EVAL_PERIOD"),
    "bert": ("OPT_LAMB_BETA_1", "EVAL_ITER_SAMPLES", "MAX_SAMPLES_TERMINATION"),
    "llama_lora": ("MBS", "TP", "SKIP_EVALS"),
    "llama31": ("MODEL_SIZE",),
}
# What we lack, and the names that ask for it unless they are off. None of these stops a run.
_LACKING = {
    "attention in FP8": r"FP8_DPA|NVTE_(FP8_DPA|DPA_FP8)\w+",
    "a change from FP4 to FP8 during the run": r"HEALING_\w+|\w+_HEALING",
    "FP8 and FP4 options": r"(?!NVTE_NVFP4_)(NVTE_\w*|NV)?FP[48]\w+|PRE_QUANTIZED_MODEL|\w*LAYERS_\w*BF16",
    "NVIDIA's CUDA graphs (CUDA_GRAPHS=1 records whole steps)": r"\w*CUDA_GRAPH\w*|CG_WEIGHT_CACHING",
    "NVIDIA's overlap options": r"(MC_|MCORE_OPTIM_|NVTE_|DDP_)?(TP_(COMM_)?)?OVERLAP\w*|ALIGN_PARAM_GATHER"
    r"|DEFER_EMBEDDING_WGRAD_COMPUTE|WGRAD_DEFERRAL_LIMIT|BUCKET_SIZE|UB_SKIPMC|TE_UB_\w+|\w+_[DW]GRAD_SM",
    "NVIDIA's kernels": r"NVTE_(FLASH|FUSED|NORM|FWD|BWD|RS|UB|TORCH)_\w+|USE_TE_OPS|FUSED_\w*QKV_ROPE|CE_FUSION_IMPL"
    r"|USE_FLASH_ATTENTION|ON_DEVICE_CLIP_GRAD|LORA_A2A|NEMO_LORA_\w+",
    "NVIDIA's network tuning": r"(USE_)?SHARP|USE_NVSHMEM|NCCL_CFG_PATH",
    "MXNet, Horovod and DALI": r"(MXNET|HOROVOD|DALI)_(?!VERSION|BUILD|URL)\w+|KVSTORE|INPUT_BATCH_MULTIPLIER",
    "clock and power control": r"VBOOST_VALUE|MAXQ_CLK|MINEDP_CLK|SUSTAINED_TRAINING_TIME",
    "steps of NVIDIA's run.sub": r"NCCL_TEST|VERIFY_MOUNTS|NVTX_FLAG|SLOW_DATADIR|DROPCACHE_CMD|BINDCMD",
    "fp16 with loss scaling": r"INIT_LOSS_SCALE",
    "batch norm across devices": r"BN_GROUP",
    "a limit in samples (MAX_STEPS ends a run)": r"MAX_SAMPLES_TERMINATION",
    "another depth": r"OVERWRITTEN_NUM_LAYERS",
    "synthetic training data": r"USE_SYNTHETIC_DATA|SYNTH_DATA|MOCK_DATASET",
    "NVIDIA's mounts (set DATADIR and MODEL)": r"DATADIR_PHASE2\w*|CHECKPOINTDIR_PHASE1|LOAD_CHECKPOINT(S_PATH)?",
    "NeMo's memory options (set SHARDING or RECOMPUTE)": r"FSDP|ACT_CKPT_\w+|RECOMPUTE_\w+|CPU_OFFLOADING",
    "NeMo's own options": r"EXTRA_ARGS|LIMIT_\w+_BATCHES|WARMUP_VALIDATION_STEPS|GC_(TRAIN|VALID)|ASYM_PP_\w+"
    r"|TRAIN_ONLY|LEGACY_DATASET|INIT_GLOBAL_STEP|MAX_SEQLEN|CP_EVAL|EXPERT_PARALLEL|NO_CKPT",
}
_AS_IT_IS_HERE = {("FP4_RECIPE", "nvfp4"), ("FP8_HYBRID", "true"), ("FP8_HYBRID", "1")}
_OFF = ("", "0", "false", "no", "off", "null", "none")


class Source(IntEnum):
    """Where a value comes from. The higher one wins."""

    ENVIRONMENT = 0
    FILE = 1
    SET = 2


@dataclass
class Translation:
    texts: dict[str, str]
    sources: Mapping[str, Source]
    notes: list[str] = field(default_factory=list)
    respelled: dict[str, str] = field(default_factory=dict)  # Our name, and the one that the user wrote.

    def get(self, name: str) -> str:
        return self.texts.get(name, "").strip()

    def source(self, name: str) -> Source:
        return self.sources.get(name, Source.ENVIRONMENT)

    def is_on(self, name: str) -> bool:
        return self.get(name).lower() not in _OFF

    def is_turned_off(self, name: str) -> bool:
        return bool(self.get(name)) and not self.is_on(name)

    def qualifier(self, name: str, of: str) -> str:
        """A name that changes what another means. Left in the shell, it must not change what a file says."""
        return "" if self.source(name) == Source.ENVIRONMENT and self.source(of) == Source.FILE else self.get(name)

    def is_open(self, name: str, to: str) -> bool:
        """Whether `name` may be derived from `to`: nothing of the same or a higher rank sets it."""
        return not self.get(name) or self.source(name) < self.source(to)


def benchmarks_suggested_by(variables: Mapping[str, str]) -> list[str]:
    """NVIDIA's configs do not name their benchmark. Ours export BENCHMARK."""
    return [family for family, signs in _SIGNS.items() if any(map(variables.get, signs))]


def translated_names(family: str) -> list[str]:
    return [*_SPELLINGS.get(family, {}), *_READ.get(family, [])]


def lacking_feature(name: str) -> str | None:
    return next((feature for feature, names in _LACKING.items() if re.fullmatch(names, name)), None)


def translate(family: str, settings: list[str], texts: Mapping[str, str], sources: Mapping[str, Source]) -> Translation:
    """`texts` under the names in `settings`, with notes on all that will not be done as asked."""
    config = Translation(dict(texts), sources)
    for theirs, ours in _SPELLINGS.get(family, {}).items():
        _respell(config, theirs, ours)
    for rule in (_launch_defaults, *_RULES.get(family, ()), _recipe):
        rule(config)
    others = sorted(name for name in texts.keys() - {*settings, *translated_names(family)} if config.is_on(name))
    asked = {name: lacking_feature(name) for name in others if (name, config.get(name).lower()) not in _AS_IT_IS_HERE}
    for feature in _LACKING:
        if names := [name for name in asked if asked[name] == feature]:
            config.notes.append(f"not available, and left out: {feature}: {', '.join(names)}")
    return config


def _respell(config: Translation, theirs: str, ours: str) -> None:
    if theirs not in config.texts or config.source(theirs) < config.source(ours):
        return
    if config.source(theirs) == config.source(ours) and config.get(ours):
        if config.get(theirs) not in ("", config.get(ours)):
            raise InputError(
                f"{ours}={config.get(ours)} and {theirs}={config.get(theirs)} are one setting with two values: "
                "unset one, or choose with --set"
            )
        return
    config.texts[ours] = config.get(theirs)
    config.respelled[ours] = theirs


def _launch_defaults(config: Translation) -> None:
    """NVIDIA's run.sub fills these in. Its configs for nodes of eight may leave DGXNGPU to it."""
    if not config.get("SEED"):
        config.texts["SEED"] = config.get("SEED_BASE")
    if not config.get("DGXNGPU") and re.search(r"_\d+x8x\d", config.get("DGXSYSTEM")):
        config.texts["DGXNGPU"] = "8"


def _recipe(config: Translation) -> None:
    if config.get("FP8_RECIPE").lower() == "tensorwise":
        config.texts["FP8_RECIPE"] = "current"
    if not config.is_on("FP8") and config.get("FP8_RECIPE").lower() not in FP8_RECIPES:
        config.texts["FP8_RECIPE"] = ""


def _lora_activations(config: Translation) -> None:
    """Some of NVIDIA's configs have both names."""
    if config.get("FP8_ACTIVATION") and config.is_open("FP8_ACT", to="FP8_ACTIVATION"):
        config.texts["FP8_ACT"] = config.get("FP8_ACTIVATION")
        config.respelled["FP8_ACT"] = "FP8_ACTIVATION"


def _llama_layout(config: Translation) -> None:
    if not config.is_on("INTERLEAVED_PIPELINE"):
        config.texts["INTERLEAVED_PIPELINE"] = ""
    switch = max("SP", "SEQ_PARALLEL", key=lambda name: (bool(config.get(name)), config.source(name)))
    if config.is_turned_off(switch) and config.get("TP") not in ("", "1"):
        config.notes.append(f"{switch}={config.get(switch)} is not available: with TP, sequence parallelism is on")


def _lora_start(config: Translation) -> None:
    _warmup_share(config, "WARMUP_RATIO", math.ceil)
    if config.qualifier("WARMUP", of="WARMUP_TRAIN_STEPS") and config.is_turned_off("WARMUP"):
        config.texts["WARMUP_TRAIN_STEPS"] = "0"  # WARMUP is about the untimed steps, not the learning rate.
    if config.is_turned_off("LOAD_CKPT"):
        config.notes.append(f"LOAD_CKPT={config.get('LOAD_CKPT')} is not available: the base always comes from MODEL")


def _pretraining(config: Translation) -> None:
    if config.is_on("USE_DIST_OPTIMIZER") and config.is_open("SHARDING", to="USE_DIST_OPTIMIZER"):
        config.texts["SHARDING"] = "fsdp"
        config.notes.append("USE_DIST_OPTIMIZER becomes SHARDING=fsdp, which shards the weights as well")
    if config.get("MODEL_SIZE").lower() != "405b":
        return
    # NVIDIA states the horizon for a batch of 1152 and scales it, which is what our default does.
    if config.get("OPT_LR_DECAY_STEPS") == "1200000":
        config.texts["OPT_LR_DECAY_STEPS"] = ""
    # Given an interval, NVIDIA skips no evaluations.
    if "TP" in config.respelled and config.get("VAL_CHECK_INTERVAL") and not config.get("SKIP_EVALS"):
        config.texts["SKIP_EVALS"] = "0"


def _bert_packing(config: Translation) -> None:
    """A packed BATCHSIZE counts rows. NVIDIA's trainer goes by its flags, and never reads PACKING_FACTOR."""
    flags, stated = (config.qualifier(name, of="BATCHSIZE") for name in ("EXTRA_PARAMS", "PACKING_FACTOR"))
    factor = stated or "1"
    if flags and config.source("EXTRA_PARAMS") >= config.source("PACKING_FACTOR"):
        rate = re.search(r"--average_packing_rate[= ]+(\S+)", flags)
        factor = "1" if "--packed_samples" not in flags else rate[1] if rate else "2"
        if stated not in ("", factor):
            config.notes.append(f"PACKING_FACTOR={stated} is ignored: by EXTRA_PARAMS, a row has {factor} sample(s)")
    if not re.fullmatch("[1-9]", factor):
        raise InputError(f"PACKING_FACTOR={factor} must be a whole number from 1 to 9")
    if factor != "1" and not config.get("BATCHSIZE"):
        raise InputError("a packed config must set BATCHSIZE, in rows")
    if factor != "1" and re.fullmatch("[0-9]{1,9}", rows := config.get("BATCHSIZE")):
        config.texts["BATCHSIZE"] = samples = str(int(rows) * int(factor))
        config.notes.append(f"BATCHSIZE={rows} packed rows become {samples}, since it counts samples here")


def _bert_flags(config: Translation) -> None:
    flags = re.findall(r"--[\w-]+", config.get("EXTRA_PARAMS"))
    if "--use_transformer_engine2" in flags and config.is_open("FP8", to="EXTRA_PARAMS"):
        config.texts["FP8"] = "1"
        config.notes.append("--use_transformer_engine2 in EXTRA_PARAMS means FP8=1")
    read = "--packed_samples", "--average_packing_rate", "--use_transformer_engine2"
    if others := [flag for flag in flags if flag not in read]:
        config.notes.append(f"not available, and left out: the flags in EXTRA_PARAMS: {', '.join(others)}")


def _bert_schedule(config: Translation) -> None:
    for name in ("WARMUP_STEPS", "START_WARMUP_STEP"):  # NVIDIA's trainer reads them as floats.
        config.texts[name] = re.sub(r"\.0*$", "", config.get(name))
    _warmup_share(config, "WARMUP_PROPORTION", math.floor)
    if (first := config.get("EVAL_ITER_START_SAMPLES")) not in ("", config.get("EVAL_ITER_SAMPLES")):
        config.notes.append(f"EVAL_ITER_START_SAMPLES={first} is not available: evaluation starts after one interval")
    if config.get("PHASE") not in ("", "2"):
        config.notes.append(f"PHASE={config.get('PHASE')} is not available: the benchmark is phase 2")


def _warmup_share(config: Translation, name: str, rounded: Callable[[float], int]) -> None:
    """A share of MAX_STEPS, which counts where WARMUP_STEPS does not ask for a warm-up."""
    text = config.get(name)
    if not text or config.is_on("WARMUP_STEPS") or config.source(name) < config.source("WARMUP_STEPS"):
        return
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise InputError(f"{name}={text} must be a number from 0 to 1")
    if share:
        if not re.fullmatch("[0-9]{1,9}", config.get("MAX_STEPS")):
            raise InputError(f"{name}={text} is a share of MAX_STEPS, which must be set to a whole number")
        config.texts["WARMUP_STEPS"] = str(rounded(share * int(config.get("MAX_STEPS"))))


_RULES = {
    "bert": (_bert_packing, _bert_flags, _bert_schedule),
    "llama_lora": (_llama_layout, _lora_start, _lora_activations),
    "llama31": (_llama_layout, _pretraining),
}
