# shellcheck shell=bash disable=SC2034,SC2163,SC2316
# Every shipped config first calls mlperf_train_reset, which takes back what the config before it exported in this
# shell, and keeps what the user exported. It is a function, so that a copy of a config finds it too.
#
# MLPERF_TRAIN_SOURCED has a line for each export of the last config: the name, its value, and any value before that.

# The names that make up a batch, layout, precision, schedule or shape. Each benchmark adds its own in its reset.sh.
_mlperf_train_names=" $(cat "$(dirname "${BASH_SOURCE[0]}")"/*/reset.sh 2>/dev/null | sed -n 's/^unset //p' | tr '\r\n' '  ')
    DGXSYSTEM DGXNNODES DGXNGPU DGXSOCKETCORES DGXNSOCKET DGXHT MINI SEGMENT HPU_MODE WARMUP_TRAIN_STEPS
    FP8 FP4 FP8_PROVIDER FP8_RECIPE FP8_ACT CUDA_GRAPHS DEFAULT_CUDA_GRAPHS TP_COMM_OVERLAP
    TP PP CP INTERLEAVED_PIPELINE TP_PP_DP_MAPPING SHARDING SHARD_SIZE RECOMPUTE
    BATCHSIZE GRADIENT_STEPS MINIBS MBS VAL_MBS GBS NNODES GPUS_PER_NODE
    TENSOR_MODEL_PARALLEL PIPELINE_MODEL_PARALLEL CONTEXT_PARALLEL MICRO_BATCH_SIZE TENSOR_PARALLEL_SIZE
    LR MAX_LR WD MAX_STEPS WARMUP_STEPS VAL_CHECK_INTERVAL OVERWRITTEN_NUM_LAYERS IMAGE_SIZE DECODER "
_mlperf_train_names=${_mlperf_train_names//$'\n'/ }

mlperf_train_reset() {
    local IFS=$' \t\n' name value line names='' _sourcing
    while read -r line; do
        [ -z "$line" ] || eval "_mlperf_train_take_back $line"
    done <<<"${MLPERF_TRAIN_SOURCED-}"

    # What still looks like a whole config came from one that kept no record, such as NVIDIA's or MLCommons'.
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

_mlperf_train_take_back() {
    [[ ${!1+set} && ${!1} == "$2" ]] || return 0
    if (($# > 2)); then builtin export "$1=$3"; else unset "$1"; fi
}

# Sets the caller's _sourcing to the file that the user is sourcing at this moment, if any.
_mlperf_train_find_sourcing() {
    local depth
    _sourcing=''
    for depth in "${!FUNCNAME[@]}"; do
        [[ ${FUNCNAME[depth]} != source ]] || _sourcing=${BASH_SOURCE[depth]}
    done
}

# Arguments: the file that exports, then the words of its `export`, which has not run yet.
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
        # A second export by the same config must not pass off the first as the user's.
        [[ $'\n'${MLPERF_TRAIN_SOURCED-} != *$'\n'"$_name "* ]] || _entry=''
        _mlperf_train_typed=${_mlperf_train_typed-}
        _mlperf_train_typed=${_mlperf_train_typed// $_name /}
        if [[ -n $_sourcing && $_sourcing == "${_mlperf_train_outermost-}" &&
            ($_file == "${_mlperf_train_caller-}" || $_mlperf_train_names == *" $_name "*) ]]; then
            printf -v _line '%s %q' "$_name" "${_word#*=}"
            _kept+=$_line$_entry$'\n'
        else
            [[ -n $_sourcing ]] || _mlperf_train_typed+=" $_name "
            [[ ! $_name =~ ^(NEXP|MODEL|NUMEPOCHS|PRECISION|CUDA_GRAPHS)$ ]] || unset "DEFAULT_$_name"
        fi
        MLPERF_TRAIN_SOURCED=$_kept
    done
}

# bash leaves no trace of `export NEXP=3` where NEXP is 3 already, so this takes note before it calls the builtin.
# A POSIX shell does not allow that. There, the next config takes the last one for somebody else's.
if [[ ! -o posix ]]; then
    export() {
        _mlperf_train_record "${BASH_SOURCE[1]-}" "$@"
        builtin export "$@"
    }
    builtin export -nf export
fi
