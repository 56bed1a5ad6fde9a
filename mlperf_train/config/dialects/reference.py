"""The names of MLCommons' reference: the configs of Llama 3.1, and LoRA's options in capitals."""

import math
import re

from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Source, Translation
from mlperf_train.parallel.placement import launcher_placement

SHARED_SPELLINGS = {"NNODES": "DGXNNODES", "GPUS_PER_NODE": "DGXNGPU", "MAX_LR": "LR", "LEARNING_RATE": "LR"}
SPELLINGS = {
    "llama_lora": {"TENSOR_PARALLEL_SIZE": "TP", "TARGET_EVAL_LOSS": "TARGET"},
    "llama31": {"TENSOR_PARALLEL_SIZE": "TP", "SIZE": "MODEL_SIZE", "PREPROCESSED_PATH": "DATADIR"},
}
SHARED_READ = ["GBS", "GLOBAL_BATCH_SIZE"]
_CHECKPOINTS = ["USE_CKPT", "MODEL_CKPT", "FROM_HF", "SAVE_CKPT", "CONTINUAL_CKPT"]
READ = {"llama31": ["EVAL_EVERY", "START_EVAL_AT", "SEEDS", *_CHECKPOINTS]}
# The reference fixes 405B's layout in its code.
_LAYOUT_405B = {"TP": 8, "PP": 9, "CP": 4, "INTERLEAVED_PIPELINE": 7}


def drop_site_names(config: Translation) -> None:
    """Other programs export these too. In the environment they count beside more of the reference's names."""
    if config.source("SIZE") == Source.ENVIRONMENT and not re.fullmatch(r"(?i)\d+b", config.get("SIZE")):
        config.texts.pop("SIZE", None)
    if config.get("TENSOR_PARALLEL_SIZE") == "0":  # The reference's "as in the recipe".
        del config.texts["TENSOR_PARALLEL_SIZE"]
    if any(config.get(name) and config.source(name) == Source.ENVIRONMENT for name in (*SHARED_READ, "SIZE")):
        return
    for theirs, ours in ("NNODES", "DGXNNODES"), ("GPUS_PER_NODE", "DGXNGPU"):
        if config.source(theirs) > Source.ENVIRONMENT or (config.family == "llama31" and not config.get(ours)):
            continue
        if config.source(ours) == Source.ENVIRONMENT and config.get(theirs) not in ("", config.get(ours) or "1"):
            config.notes.append(f"the exported {config.shown(theirs)} is taken for another program's; ours is {ours}")
        config.texts.pop(theirs, None)


def translate(config: Translation, settings: list[str]) -> None:
    config.respell("GLOBAL_BATCH_SIZE", "GBS")
    if config.family == "llama31":
        _layout(config)
    _global_batch(config, "MINIBS" if "MINIBS" in settings else "BATCHSIZE")
    if config.family == "llama31":
        for rule in (_cadence, _seeds, _checkpoints):
            rule(config)


def _devices(config: Translation) -> int:
    """Under a launcher, a run takes its number of ranks."""
    placement = launcher_placement()
    return placement.size if placement else config.count("DGXNNODES") * config.count("DGXNGPU")


def _replicas(config: Translation) -> int:
    split = math.prod(config.count(name) for name in ("TP", "PP", "CP"))
    if (devices := _devices(config)) % split:
        raise InputError(f"TP x PP x CP = {split} does not divide the {devices} device(s)")
    return devices // split


def _layout(config: Translation) -> None:
    """What the reference's code does where its config is silent."""
    if config.respelled.get("MODEL_SIZE") != "SIZE" or _devices(config) == 1:
        return
    taken = {} if config.get("SHARDING") or config.is_on("CUDA_GRAPHS") else {"SHARDING": "fsdp"}
    is_open = config.get("MODEL_SIZE").lower() == "405b" and not any(map(config.get, _LAYOUT_405B))
    if is_open and _devices(config) % math.prod(_LAYOUT_405B[name] for name in ("TP", "PP", "CP")) == 0:
        taken |= {name: str(size) for name, size in _LAYOUT_405B.items()}
    if taken:
        config.texts |= taken
        listed = " ".join(map(config.shown, taken))
        config.notes.append(f"{listed}, since MLCommons' reference splits the model or its optimizer in its code")


def _global_batch(config: Translation, ours: str) -> None:
    if not config.get("GBS"):
        return
    if config.outranks(ours, "GBS"):
        config.superseded.append("GLOBAL_BATCH_SIZE")  # GBS may stand for it.
        return
    share, rest = divmod(config.count("GBS"), replicas := _replicas(config))
    if rest:
        raise InputError(f"{config.shown('GBS')} is not a multiple of the {replicas} data-parallel replicas")
    config.derive(ours, str(share), "GBS")


def _cadence(config: Translation) -> None:
    """The reference counts samples, and we count steps."""
    if config.get("EVAL_EVERY") and not config.outranks("VAL_CHECK_INTERVAL", "EVAL_EVERY"):
        steps = math.ceil(config.count("EVAL_EVERY") / _batch(config, "EVAL_EVERY"))
        config.derive("VAL_CHECK_INTERVAL", str(steps), "EVAL_EVERY")
    if config.get("START_EVAL_AT") and not config.outranks("SKIP_EVALS", "START_EVAL_AT"):
        skipped = 0
        if first := config.count("START_EVAL_AT", at_least=0):
            if not config.get("VAL_CHECK_INTERVAL"):
                raise InputError(f"{config.shown('START_EVAL_AT')} needs EVAL_EVERY")
            skipped = math.ceil(first / (config.count("VAL_CHECK_INTERVAL") * _batch(config, "START_EVAL_AT"))) - 1
        config.derive("SKIP_EVALS", str(skipped), "START_EVAL_AT")


def _batch(config: Translation, needed_by: str) -> int:
    if not config.get("MINIBS"):
        raise InputError(f"{config.shown(needed_by)} counts samples, and so needs GBS or MINIBS")
    return config.count("MINIBS") * _replicas(config)


def _seeds(config: Translation) -> None:
    """A SEED of the same rank wins, since run.sub exports one for each trial."""
    if not config.get("SEEDS") or not config.is_open("SEED", to="SEEDS") or config.outranks("SEED", "SEEDS"):
        return
    seeds = config.get("SEEDS").split()[: config.count("NEXP")]
    if not seeds[0].isdecimal() or seeds != [str(int(seeds[0]) + run) for run in range(len(seeds))]:
        raise InputError(
            f"{config.shown('SEEDS')} is not available: run i gets SEED + i. Give consecutive seeds, or start one "
            "run for each with SEED and --runs 1."
        )
    config.texts["SEED"] = seeds[0]


def _checkpoints(config: Translation) -> None:
    if config.is_on("SAVE_CKPT"):
        config.respell("CONTINUAL_CKPT", "SAVE_DIR")
        if not config.get("SAVE_DIR"):
            raise InputError(f"{config.shown('SAVE_CKPT')} needs a folder in CONTINUAL_CKPT or SAVE_DIR")
    if config.is_turned_off("USE_CKPT"):
        if config.is_on("MODEL_CKPT"):
            config.notes.append(f"MODEL_CKPT is not loaded, because of {config.shown('USE_CKPT')}")
        return
    if config.is_on("MODEL_CKPT"):
        config.respell("MODEL_CKPT", "MODEL")
    if config.qualifier("USE_CKPT", of="MODEL") and not config.get("MODEL"):
        raise InputError(f"{config.shown('USE_CKPT')} needs the weights in MODEL_CKPT or MODEL")
    if config.get("USE_CKPT") and config.is_turned_off("FROM_HF"):
        raise InputError(f"{config.shown('FROM_HF')} is not available: a run starts from weights, and never resumes")
