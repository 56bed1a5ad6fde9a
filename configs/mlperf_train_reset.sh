# shellcheck shell=bash
# Every shipped config calls this first, to forget what an earlier config left in the same shell.
# It is a function, so that a copy of a config finds it too, once any shipped one has been sourced.

# Each benchmark lists its own names in its reset.sh. They are read now, since the shell may later be elsewhere.
eval "mlperf_train_reset_benchmarks() { :
$(cat "$(dirname "${BASH_SOURCE[0]}")"/*/reset.sh 2>/dev/null | tr -d '\r')
}"

mlperf_train_reset() {
    # All configs, NVIDIA's too, export DGXSYSTEM. Without it, whatever is exported is the user's own.
    if [ -n "${DGXSYSTEM-}" ]; then
        unset MINI SEGMENT HPU_MODE WARMUP_TRAIN_STEPS
        unset FP8 FP4 FP8_PROVIDER FP8_RECIPE FP8_ACT CUDA_GRAPHS TP_COMM_OVERLAP
        unset TP PP CP INTERLEAVED_PIPELINE TP_PP_DP_MAPPING SHARDING SHARD_SIZE RECOMPUTE
        unset BATCHSIZE GRADIENT_STEPS MINIBS MBS VAL_MBS
        unset TENSOR_MODEL_PARALLEL PIPELINE_MODEL_PARALLEL CONTEXT_PARALLEL MICRO_BATCH_SIZE
        unset LR WD MAX_STEPS WARMUP_STEPS VAL_CHECK_INTERVAL
        unset OVERWRITTEN_NUM_LAYERS IMAGE_SIZE DECODER
        mlperf_train_reset_benchmarks
        [ "${DEVICE-}" != hpu ] || unset DEVICE
    fi

    # Configs yield to the user on these three. DEFAULT_<name> holds the value where a config had to fill it in.
    [ "${NEXP-}" != "${DEFAULT_NEXP-}" ] || unset NEXP
    [ "${MODEL-}" != "${DEFAULT_MODEL-}" ] || unset MODEL
    [ "${NUMEPOCHS-}" != "${DEFAULT_NUMEPOCHS-}" ] || unset NUMEPOCHS
    export DEFAULT_NEXP='' DEFAULT_MODEL='' DEFAULT_NUMEPOCHS=''
}
