# shellcheck shell=bash
# This benchmark's own names, which ../mlperf_train_reset.sh forgets.
unset MAX_SEQ_LENGTH ADAM_EPSILON EVAL_PERIOD
