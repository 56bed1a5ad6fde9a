# shellcheck shell=bash
# This benchmark's own names, which ../mlperf_train_reset.sh forgets.
unset MODEL_SIZE HIDDEN_SIZE NUM_HEADS NUM_KV_HEADS FFN_SIZE VOCAB_SIZE SEQ_LENGTH
unset MIN_LR OPT_LR_DECAY_STEPS VAL_SAMPLES TARGET_LOG_PPL USE_DIST_OPTIMIZER
