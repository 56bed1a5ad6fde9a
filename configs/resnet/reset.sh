# shellcheck shell=bash
# This benchmark's own names, which ../mlperf_train_reset.sh forgets.
unset RESNET_DEPTH RESNET_WIDTH CROP_MIN_AREA FLIP
unset WARMUP_EPOCHS MOM EVAL_OFFSET EVAL_PERIOD
