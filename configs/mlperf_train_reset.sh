# shellcheck shell=bash
# Every shipped config calls this first, to forget what an earlier config left in the same shell.
# It is a function, so that a copy of a config finds it too, once any shipped one has been sourced.

mlperf_train_reset() {
    # All configs, NVIDIA's too, export DGXSYSTEM. Without it, whatever is exported is the user's own.
    if [ -n "${DGXSYSTEM-}" ]; then
        unset MINI SEGMENT HPU_MODE WARMUP_TRAIN_STEPS
        unset FP8 FP4 FP8_PROVIDER FP8_RECIPE FP8_ACT CUDA_GRAPHS TP_COMM_OVERLAP
        unset TP PP CP INTERLEAVED_PIPELINE TP_PP_DP_MAPPING SHARDING SHARD_SIZE RECOMPUTE
        unset BATCHSIZE GRADIENT_STEPS MINIBS MBS VAL_MBS
        unset LR MIN_LR MAX_STEPS WARMUP_STEPS START_WARMUP_STEP OPT_LR_DECAY_STEPS WARMUP_EPOCHS
        unset WD MOM OPT_LAMB_BETA_1 OPT_LAMB_BETA_2 WEIGHT_DECAY_RATE
        unset EVAL_OFFSET EVAL_PERIOD EVAL_ITER_SAMPLES VAL_CHECK_INTERVAL SKIP_EVALS VAL_SAMPLES
        unset RESNET_DEPTH RESNET_WIDTH IMAGE_SIZE CROP_MIN_AREA FLIP
        unset MODEL_SIZE OVERWRITTEN_NUM_LAYERS HIDDEN_SIZE NUM_HEADS NUM_KV_HEADS FFN_SIZE VOCAB_SIZE SEQ_LENGTH
        unset TENSOR_MODEL_PARALLEL PIPELINE_MODEL_PARALLEL CONTEXT_PARALLEL MICRO_BATCH_SIZE USE_DIST_OPTIMIZER
        unset TARGET_LOG_PPL PACKING_FACTOR EXTRA_PARAMS WARMUP_PROPORTION WARMUP_RATIO
        unset FP8_ACTIVATION
        [ "${DEVICE-}" != hpu ] || unset DEVICE
    fi

    # Configs yield to the user on these three. DEFAULT_<name> holds the value where a config had to fill it in.
    [ "${NEXP-}" != "${DEFAULT_NEXP-}" ] || unset NEXP
    [ "${MODEL-}" != "${DEFAULT_MODEL-}" ] || unset MODEL
    [ "${NUMEPOCHS-}" != "${DEFAULT_NUMEPOCHS-}" ] || unset NUMEPOCHS
    export DEFAULT_NEXP='' DEFAULT_MODEL='' DEFAULT_NUMEPOCHS=''
}
