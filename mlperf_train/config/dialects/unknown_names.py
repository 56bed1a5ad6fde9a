"""Check the names that are not ours. Accept those of other programs, and reject one that was meant as a setting."""

import difflib
import re
from collections.abc import Iterable, Mapping

from mlperf_train.config.dialects.unsupported import is_unsupported
from mlperf_train.config.registry import dialect_of, families, settings_class
from mlperf_train.errors import InputError
from mlperf_train.interface.dialect import Source, Translation, are_equal

# These configure the job rather than the run. In the DEFAULT_ names, a shipped config records its defaults.
_JOB_NAMES = (
    r"BENCHMARK|CONT|WALLTIME(_RUNANDTIME|_MINUTES)?|SEGMENT|SEED_BASE|DATESTAMP|CHECK_(COMPLIANCE|PLAN)|SLURM_MPI_TYPE"
    r"|MASTER_(ADDR|PORT)|MLPERF_(RULESET|SYSTEM_NAME|CLUSTER_NAME|PYTHON)|CONTAINER_RUNTIME|EXTRA_MOUNTS|RUN_AND_TIME"
    r"|DEFAULT_(NEXP|MODEL|NUMEPOCHS|PRECISION|CUDA_GRAPHS|FP4)|TRIAL(_SEED|_PORT)?|SETTING_NAMES"
)
# A library, a compiler or the system reads these.
_LIBRARIES = (
    r"(NCCL|TORCH|PYTORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|CUDA|CUBLAS|CUDNN|NVTE|NVIDIA|GLOO|UCX|FI|SHARP_COLL|OMP|KMP"
    r"|MKL|DNNL|ONEDNN|ATEN|OPENBLAS|HF|TOKENIZERS|HABANA|HCCL|PT_HPU|HIP|ROCR|HSA|RCCL|DS|XDG|MLPERF_TRAIN|LC)_\w+"
    r"|PATH|TMPDIR|HOME|CC|CXX|LANG|(?i:(https?|no)_proxy)"
)
# A process reads these as it starts, or its launcher does.
_READ_AT_START = r"(LD|MALLOC|SBATCH|SLURM|SRUN|OMPI|PMIX?|I_MPI|ENROOT|APPTAINER|SINGULARITY)_\w+|PYTHON\w+"
_OTHER_PROGRAMS = (
    r"(WANDB|MLFLOW|MLLOG|MLPERF|CMAKE|CONDA|PIP|AWS|APILOG|PROFILE|NSYS|PBS|LSB|SOURCE_DATE)_\w+"
    r"|\w*THREADS|\w+_VERSION"
)

# Maps other trainers' names to our settings. The first setting that the benchmark has is suggested.
_SYNONYMS = {
    r"(NUM|N)?_?(GPUS?|DEVICES)(_PER_NODE)?|N?PROCS?_PER_NODE": ("DGXNGPU",),
    r"(NUM_?|N_)?NODES": ("DGXNNODES",),
    r"(PER_(DEVICE|GPU)_|LOCAL_)?(TRAIN_)?(BATCH(_?SIZE)?|BS)": ("BATCHSIZE", "MINIBS"),
    r"GRAD(IENT)?_ACC\w*|ACCUM\w*": ("GRADIENT_STEPS", "MINIBS"),
    r"(NUM_|N_|MAX_)?(TRAIN_)?EPOCHS?": ("NUMEPOCHS", "MAX_STEPS"),
    r"(NUM_|MAX_|TOTAL_)?(TRAIN(ING)?_)?(STEPS|ITERS|ITERATIONS)": ("MAX_STEPS", "NUMEPOCHS"),
    r"(BASE|PEAK|INIT)_(LR|LEARNING_RATE)": ("LR",),
    r"WEIGHT_DECAY|WD": ("WD", "WEIGHT_DECAY_RATE"),
    r"(NUM_|N_)RUNS": ("NEXP",),
    r"RANDOM_SEED": ("SEED",),
    r"(USE_)?(BF16|FP16|FP32|AMP)|DTYPE|MIXED_PRECISION": ("PRECISION",),
    r"DATA(SET)?_?(DIR|PATH|ROOT|FOLDER)|DATASET": ("DATADIR",),
    r"(PRETRAINED_|BASE_)?MODEL_(DIR|PATH|NAME|ID|NAME_OR_PATH)|INIT_CHECKPOINT": ("MODEL",),
}
_COUNTED_BY_CLUSTERS = ("DGXNNODES", "DGXNGPU")  # Schedulers and job scripts export these under their own names.
_PATH_SETTINGS = ("DATADIR", "EVALDIR", "MODEL", "SAVE_DIR")
_TEXT_SETTINGS = ("PRECISION", "DEVICE", "SHARDING", "MODEL_SIZE", "DGXSYSTEM", "IMAGE_COLUMN", "TEXT_COLUMN")
_HYPERPARAMETER_WORDS = (
    r"LR|LEARNING_RATE|BATCH_?SIZE|[GM]?BS|EPOCHS?|WARM_?UP|DECAY|MOMENTUM|BETA_?[12]|EPS(ILON)?|DROPOUT"
    r"|CLIP(PING)?|GRAD_NORM|SEQ_?LEN(GTH)?|SEQUENCE_LENGTH|NUM_LAYERS|SMOOTHING|(TENSOR|PIPELINE|CONTEXT)_\w*PARALLEL"
    r"|(EVAL|VAL)_(STEPS|EVERY|INTERVAL|SAMPLES|ITERS)|MAX_STEPS|TRAIN_(STEPS|ITERS)|ZERO_STAGE"
)
_ALGORITHM_NAMES = r"OPTIMIZER|OPTIM|LRSCHED|LR_SCHEDULE\w*"
_SPEED_ONLY_SETTINGS = ("RECOMPUTE", "PACKED_ROWS", "VAL_MBS")
_NUMBER_OR_SWITCH = r"(?i)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|yes|no|on|off"


def is_library_variable(name: str) -> bool:
    return bool(re.fullmatch(_LIBRARIES, name))


def is_job_variable(name: str) -> bool:
    return bool(re.fullmatch(_JOB_NAMES, name))


def is_read_at_start(name: str) -> bool:
    return bool(re.fullmatch(_READ_AT_START, name))


def unrecognized(family: str, names: set[str]) -> set[str]:
    """Return those of `names` that are neither unsupported options nor a job's variables."""
    return {name for name in names if not is_unsupported(family, name) and not is_job_variable(name)}


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def reject_mistaken_settings(config: Translation, names: Iterable[str], spellings: Mapping[str, str]) -> None:
    """Raise if one of `names` was probably meant as a setting. `spellings` maps every known name to our setting."""
    all_settings = {name for family in families() for name in settings_class(family).names()}
    for name in sorted(names):
        value, in_file = config.get(name), config.source(name) == Source.FILE
        if not value or re.fullmatch(f"{_LIBRARIES}|{_READ_AT_START}|{_OTHER_PROGRAMS}", name):
            continue
        is_number = bool(re.fullmatch(_NUMBER_OR_SWITCH, value))
        problem = f"{'' if in_file else 'the exported '}{name} is not a setting of {config.family}"
        remedy = "Correct it, or take it out." if in_file else f"Correct it, or `unset {name}`."
        if name in all_settings and not in_file:  # The user exported it for another benchmark's job.
            config.notes += [f"{problem}, and has no effect"] * (is_number and config.is_on(name))
        elif meant := _misspelt(name, spellings) or synonym(name, spellings):
            if not _would_change(config, name, ours := spellings[meant], is_number):
                continue
            if in_file or not (ours in _COUNTED_BY_CLUSTERS and config.get(ours) and synonym(name, spellings)):
                raise InputError(f"{problem}. Did you mean {meant}? {remedy}")
            config.notes.append(f"the exported {config.shown(name)} is ignored; our setting is {ours}")
        elif in_file and name not in _SPEED_ONLY_SETTINGS:
            pattern = _hyperparameter_names() if is_number else _ALGORITHM_NAMES
            if re.fullmatch(pattern, name.upper()) or (is_number and name in all_settings):
                raise InputError(f"{problem}, and would change the training. {remedy}")


def _hyperparameter_names() -> str:
    words = [word for family in families() for word in dialect_of(family).hyperparameter_words]
    return rf"(\w+_)?({'|'.join([_HYPERPARAMETER_WORDS, *words])})(_\w+)?"


def _misspelt(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that differs only in case and underscores or, if longer than three letters, by a typo."""
    letters, by_letters = name.upper().replace("_", ""), {each.replace("_", ""): each for each in known}
    longer = [each for each in by_letters if len(each) > 3]
    matches = [
        *[letters] * (letters in by_letters),
        *(each for each in longer if sorted(each) == sorted(letters)),
        *difflib.get_close_matches(letters, longer, n=1, cutoff=0.85),
    ]
    return by_letters[matches[0]] if matches else None


def synonym(name: str, known: Iterable[str]) -> str | None:
    ours = next((ours for theirs, ours in _SYNONYMS.items() if re.fullmatch(theirs, name.upper())), ())
    return next((each for each in ours if each in known), None)


def _would_change(config: Translation, name: str, ours: str, is_number: bool) -> bool:
    """Judge by the value too: COMPILER=gcc is not COMPILE, and a DATA_DIR beside DATADIR is another program's."""
    if are_equal(config.get(name), config.get(ours)) or ours == "LOGDIR":
        return False
    in_file, spelt_alike = config.source(name) == Source.FILE, name.upper().replace("_", "") == ours.replace("_", "")
    if ours in _PATH_SETTINGS:
        is_unset = config.get(ours) in ("", config.get(f"DEFAULT_{ours}"))
        return in_file and name not in ("MODE", "MODELS") and (is_unset or name.upper() == ours)
    if ours in _TEXT_SETTINGS and not is_number:
        return in_file and (spelt_alike or "," not in config.get(name))
    return (is_number and ours != "DEVICE") or (in_file and spelt_alike)
