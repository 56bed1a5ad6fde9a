# shellcheck shell=bash
# This benchmark's own names, which ../mlperf_train_reset.sh forgets.
unset SKIP_EVALS WARMUP_RATIO FP8_ACTIVATION
