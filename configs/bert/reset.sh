# shellcheck shell=bash
# This benchmark's own names, which ../mlperf_train_reset.sh forgets.
unset START_WARMUP_STEP OPT_LAMB_BETA_1 OPT_LAMB_BETA_2 WEIGHT_DECAY_RATE EVAL_ITER_SAMPLES
unset PACKING_FACTOR EXTRA_PARAMS WARMUP_PROPORTION
unset PACKED_ROWS
