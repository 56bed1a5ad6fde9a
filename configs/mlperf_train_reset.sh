# shellcheck shell=bash disable=SC2034,SC2163,SC2316
# Every shipped config starts by sourcing this file and calling mlperf_train_reset, which undoes the exports of the
# previous config in this shell and keeps the user's own. Users' copies of configs call both by name, so keep the names.
#
# A copy in another folder cannot find this file. It still calls the function if the shell has it, and hides the errors
# otherwise. It says `command source`, because a POSIX shell exits when a plain `source` fails.
#
# MLPERF_TRAIN_SOURCED has a line for each export of the last config: the name, its value, and any previous value.

# These names make up a batch, layout, precision, schedule or shape. They are unset after a config that kept no record.
# tests/config/test_shipped_configs.py compares this list with the names that the benchmarks read.
_mlperf_train_names="
    DGXSYSTEM DGXNNODES DGXNGPU DGXSOCKETCORES DGXNSOCKET DGXHT NNODES GPUS_PER_NODE NUM_WORKERS_PER_HLS SEGMENT NPAR
    MINI HPU_MODE DECODER CUDA_GRAPHS DEFAULT_CUDA_GRAPHS WARMUP WARMUP_TRAIN_STEPS EXTRA_PARAMS

    BATCHSIZE BATCH_SIZE GRADIENT_STEPS MINIBS MBS MICRO_BATCH_SIZE VAL_MBS GBS GLOBAL_BATCH_SIZE
    PACKED_ROWS PACKING_FACTOR

    TP TENSOR_MODEL_PARALLEL TENSOR_PARALLEL_SIZE PP PIPELINE_MODEL_PARALLEL CP CONTEXT_PARALLEL SP SEQ_PARALLEL
    INTERLEAVED_PIPELINE TP_PP_DP_MAPPING TP_COMM_OVERLAP SHARDING SHARD_SIZE USE_DIST_OPTIMIZER RECOMPUTE
    GRADIENT_REDUCTION

    FP8 FP4 FP8_PROVIDER FP8_RECIPE FP8_ACT FP8_ACTIVATION FP8_HEAD FP8_ATTENTION FP8_KEEP_TRANSPOSE FP4_STEPS
    DEFAULT_FP4

    LR MAX_LR LEARNING_RATE BASE_LEARNING_RATE MIN_LR LRSCHED OPT_LR_DECAY_STEPS MAX_STEPS_FOR_LR_SCHED
    MAX_STEPS START_STEPS TRAIN_EPOCHS LARS_DECAY_EPOCHS
    WARMUP_STEPS START_WARMUP_STEP WARMUP_EPOCHS WARMUP_PROPORTION WARMUP_RATIO
    WD WEIGHT_DECAY WEIGHT_DECAY_RATE MOM LR_MOMENTUM OPT_LAMB_BETA_1 OPT_LAMB_BETA_2 ADAM_EPSILON
    VAL_CHECK_INTERVAL VAL_SAMPLES SKIP_EVALS EVAL_EVERY START_EVAL_AT EVAL_ITER_SAMPLES EVAL_ITER_START_SAMPLES
    EVAL_OFFSET EVAL_OFFSET_EPOCHS EVAL_PERIOD EPOCHS_BETWEEN_EVALS TARGET_LOG_PPL

    MODEL_SIZE SIZE OVERWRITTEN_NUM_LAYERS HIDDEN_SIZE NUM_HEADS NUM_KV_HEADS FFN_SIZE VOCAB_SIZE
    SEQ_LENGTH MAX_SEQ_LENGTH PHASE RESNET_DEPTH RESNET_WIDTH IMAGE_SIZE CROP_MIN_AREA FLIP
    RESNEXT_DEPTH RESNEXT_GROUPS RESNEXT_STEM PYRAMID_WIDTH TRAINABLE_BACKBONE_LAYERS ANCHOR_SIZE
    WARMUP_FACTOR EVALBATCHSIZE

    EMBEDDING_DIM MAX_TABLE_ROWS EVALS_PER_EPOCH BATCHSIZE_EVAL SHARDING_PLAN

    NEIGHBOURS FAN_OUT NUM_CLASSES HIDDEN_DIM EPOCHS EVAL_FREQUENCY VALIDATION_FRAC VALIDATION_BATCHSIZE
    FEATURE_DTYPE FEATURE_MEMORY FP8_EMBEDDING WG_SHARDING_LOCATION VALIDATION_BATCH_SIZE

    BASE_LR CONFIG_MAX_STEPS CHECKPOINT_STEPS CLIP_TARGET SAMPLING_STEPS GUIDANCE NORM_GROUPS

    SEEDS PREPROCESSED_PATH LOAD_CHECKPOINT USE_CKPT MODEL_CKPT FROM_HF SAVE_CKPT CONTINUAL_CKPT
"
_mlperf_train_names=${_mlperf_train_names//$'\n'/ }

mlperf_train_reset() {
    local IFS=$' \t\n' name value line names='' _sourcing
    while read -r line; do
        [ -z "$line" ] || eval "_mlperf_train_undo_export $line"
    done <<<"${MLPERF_TRAIN_SOURCED-}"

    # If a whole config is still exported, it is one that kept no record, such as NVIDIA's or MLCommons'.
    if [[ -n ${DGXSYSTEM-} && -n ${DGXNNODES-} || -n ${SIZE-} && -n ${GBS-} ]]; then
        names=$_mlperf_train_names
        [[ ${DEVICE-cpu} == cpu ]] || names+=' DEVICE'
        # A resolved config sets everything.
        [[ -z ${MINI-} || -z ${MLPERF_STATUS-} ]] || names+=' SEED TARGET NEXP MODEL NUMEPOCHS DEVICE PRECISION'
        for name in NEXP MODEL NUMEPOCHS PRECISION; do
            value=DEFAULT_$name
            [[ ${!name-} != "${!value-}" ]] || names+=" $name"
        done
    fi
    for name in $names; do
        [[ ${_mlperf_train_typed-} == *" $name "* ]] || unset "$name"
    done

    # DEFAULT_<name> holds a value that a config filled in because the user had exported none.
    builtin export MLPERF_TRAIN_SOURCED='' DEFAULT_NEXP='' DEFAULT_MODEL='' DEFAULT_NUMEPOCHS='' DEFAULT_PRECISION=''
    _mlperf_train_find_sourcing
    _mlperf_train_caller=${BASH_SOURCE[1]-} _mlperf_train_outermost=$_sourcing
}

_mlperf_train_undo_export() {
    [[ ${!1+set} && ${!1} == "$2" ]] || return 0
    if (($# > 2)); then builtin export "$1=$3"; else unset "$1"; fi
}

# Set the caller's _sourcing to the outermost file that is being sourced, if any.
_mlperf_train_find_sourcing() {
    local depth
    _sourcing=''
    for depth in "${!FUNCNAME[@]}"; do
        [[ ${FUNCNAME[depth]} != source ]] || _sourcing=${BASH_SOURCE[depth]}
    done
}

# Record an `export` before it runs. The arguments are the file that contains it, then its words.
_mlperf_train_record() {
    local _word _name _line _entry _kept _file=$1 _sourcing
    _mlperf_train_find_sourcing
    shift
    for _word; do
        _name=${_word%%=*} _entry='' _kept=''
        [[ $_word == *=* && -n $_name && $_name != *[^A-Za-z0-9_]* ]] || continue
        [[ -z ${!_name-} ]] || printf -v _entry ' %q' "${!_name}"
        while IFS= read -r _line; do
            [[ -z $_line || $_line == "$_name "* ]] || _kept+=$_line$'\n'
        done <<<"${MLPERF_TRAIN_SOURCED-}"
        # If a config exports a name twice, the first value is not the user's, so it must not be restored.
        [[ $'\n'${MLPERF_TRAIN_SOURCED-} != *$'\n'"$_name "* ]] || _entry=''
        _mlperf_train_typed=${_mlperf_train_typed-}
        _mlperf_train_typed=${_mlperf_train_typed// $_name /}
        if [[ -n $_sourcing && $_sourcing == "${_mlperf_train_outermost-}" &&
            ($_file == "${_mlperf_train_caller-}" || $_mlperf_train_names == *" $_name "*) ]]; then
            printf -v _line '%s %q' "$_name" "${_word#*=}"
            _kept+=$_line$_entry$'\n'
        else
            [[ -n $_sourcing ]] || _mlperf_train_typed+=" $_name "
            [[ ! $_name =~ ^(NEXP|MODEL|NUMEPOCHS|PRECISION|CUDA_GRAPHS|FP4)$ ]] || unset "DEFAULT_$_name"
        fi
        MLPERF_TRAIN_SOURCED=$_kept
    done
}

# bash leaves no trace of `export NEXP=3` where NEXP is 3 already, so this function records every export.
# A POSIX shell does not allow a function of that name. There, each config counts as one that kept no record.
if [[ ! -o posix ]]; then
    export() {
        _mlperf_train_record "${BASH_SOURCE[1]-}" "$@"
        builtin export "$@"
    }
    builtin export -nf export
fi
