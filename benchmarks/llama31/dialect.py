"""Read the Llama 3.1 configs of NVIDIA and of MLCommons' reference."""

import math

from mlperf_train.benchmarks.llm.dialect import LAYOUT_SPELLINGS, SEQUENCE_PARALLEL_NAMES, nvidia_layout
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Dialect, Translation

_HORIZON = 1_200_000
_REFERENCE_405B_LAYOUT = {"TP": 8, "PP": 9, "CP": 4, "INTERLEAVED_PIPELINE": 7}


def _is_405b(config: Translation) -> bool:
    return config.get("MODEL_SIZE").lower() == "405b"


def _nvidia_sharding(config: Translation) -> None:
    if config.is_on("USE_DIST_OPTIMIZER") and config.may_derive("SHARDING", "USE_DIST_OPTIMIZER"):
        config.texts["SHARDING"] = "fsdp"
        config.notes.append("USE_DIST_OPTIMIZER becomes SHARDING=fsdp, which shards the weights as well")


def _nvidia_checkpoint(config: Translation) -> None:
    if config.is_on("LOAD_CHECKPOINT") and not config.get("MODEL"):
        message = f"{config.shown('LOAD_CHECKPOINT')} names NeMo's weights: set MODEL to Hugging Face's form of them"
        if not _is_405b(config):  # 8B would silently start from random weights. 405B asks for MODEL later.
            raise InputError(message)
        config.notes.append(message)


def _nvidia_schedule(config: Translation) -> None:
    if _is_405b(config):
        # NVIDIA states the horizon for a global batch of 1152 and scales it, as our default does.
        if config.get("OPT_LR_DECAY_STEPS") == str(_HORIZON):
            config.texts["OPT_LR_DECAY_STEPS"] = ""
        # NVIDIA's trainer skips no evaluations if the config sets an interval.
        is_nvidias = config.respelled.get("TP") == "TENSOR_MODEL_PARALLEL"
        if is_nvidias and config.get("VAL_CHECK_INTERVAL") and not config.get("SKIP_EVALS"):
            config.texts["SKIP_EVALS"] = "0"
    # Submissions set this to the steps of the rules' horizon that remain after the warm-up.
    if config.qualifier("MAX_STEPS_FOR_LR_SCHED", of="OPT_LR_DECAY_STEPS"):
        horizon = config.count("OPT_LR_DECAY_STEPS", _HORIZON)
        if config.count("MAX_STEPS_FOR_LR_SCHED") not in (horizon, horizon - config.count("WARMUP_STEPS", 0, 0)):
            raise InputError(
                f"{config.shown('MAX_STEPS_FOR_LR_SCHED')} is not available: unset it, and set OPT_LR_DECAY_STEPS "
                "to the step at which the decay ends"
            )


def _reference_layout(config: Translation) -> None:
    """Apply the layout that the reference hard-codes, unless the config sets one."""
    if config.respelled.get("MODEL_SIZE") != "SIZE" or config.devices() == 1:
        return
    layout = {} if config.get("SHARDING") or config.is_on("CUDA_GRAPHS") else {"SHARDING": "fsdp"}
    fits = config.devices() % math.prod(_REFERENCE_405B_LAYOUT[name] for name in ("TP", "PP", "CP")) == 0
    if _is_405b(config) and fits and not any(map(config.get, _REFERENCE_405B_LAYOUT)):
        layout |= {name: str(size) for name, size in _REFERENCE_405B_LAYOUT.items()}
    if layout:
        config.texts |= layout
        listed = " ".join(map(config.shown, layout))
        config.notes.append(f"{listed}, since MLCommons' reference splits the model or its optimizer in its code")


def _reference_evaluation(config: Translation) -> None:
    """Convert the evaluation schedule from the reference's samples to steps."""
    if config.get("EVAL_EVERY") and not config.overrides("VAL_CHECK_INTERVAL", "EVAL_EVERY"):
        steps = math.ceil(config.count("EVAL_EVERY") / _global_batch(config, "EVAL_EVERY"))
        config.derive("VAL_CHECK_INTERVAL", str(steps), "EVAL_EVERY")
    if config.get("START_EVAL_AT") and not config.overrides("SKIP_EVALS", "START_EVAL_AT"):
        skipped = 0
        if first := config.count("START_EVAL_AT", at_least=0):
            if not config.get("VAL_CHECK_INTERVAL"):
                raise InputError(f"{config.shown('START_EVAL_AT')} needs EVAL_EVERY")
            interval = config.count("VAL_CHECK_INTERVAL") * _global_batch(config, "START_EVAL_AT")
            skipped = math.ceil(first / interval) - 1
        config.derive("SKIP_EVALS", str(skipped), "START_EVAL_AT")


def _global_batch(config: Translation, needed_by: str) -> int:
    if not config.get("MINIBS"):
        raise InputError(f"{config.shown(needed_by)} counts samples, and so needs GBS or MINIBS")
    return config.count("MINIBS") * config.replicas()


def _reference_seeds(config: Translation) -> None:
    """A SEED from the same source wins over SEEDS, because run.sub exports one for each trial."""
    if not config.get("SEEDS") or not config.may_derive("SEED", "SEEDS") or config.overrides("SEED", "SEEDS"):
        return
    seeds = config.get("SEEDS").split()[: config.count("NEXP")]
    if not seeds[0].isdecimal() or seeds != [str(int(seeds[0]) + run) for run in range(len(seeds))]:
        raise InputError(
            f"{config.shown('SEEDS')} is not available: run i gets SEED + i. Give consecutive seeds, or start one "
            "run for each with SEED and --runs 1."
        )
    config.texts["SEED"] = seeds[0]


def _reference_checkpoints(config: Translation) -> None:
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


DIALECT = Dialect(
    spellings=LAYOUT_SPELLINGS
    | {"TARGET_LOG_PPL": "TARGET", "TENSOR_PARALLEL_SIZE": "TP", "SIZE": "MODEL_SIZE", "PREPROCESSED_PATH": "DATADIR"},
    reads=(
        *(*SEQUENCE_PARALLEL_NAMES, "USE_DIST_OPTIMIZER", "MAX_STEPS_FOR_LR_SCHED", "LOAD_CHECKPOINT"),
        *("EVAL_EVERY", "START_EVAL_AT", "SEEDS", "USE_CKPT", "MODEL_CKPT", "FROM_HF", "SAVE_CKPT", "CONTINUAL_CKPT"),
    ),
    fixed={"MAX_SEQLEN": ("8192", "our setting is SEQ_LENGTH")},
    rules=(nvidia_layout, _nvidia_sharding, _nvidia_checkpoint, _nvidia_schedule),
    before_global_batch=(_reference_layout,),
    after_global_batch=(_reference_evaluation, _reference_seeds, _reference_checkpoints),
    trusts_exported_counts=True,
    signs=("MODEL_SIZE",),
    sure_signs=("SIZE", "GBS"),  # The reference's configs also set MBS, which is a sign of LoRA.
)
