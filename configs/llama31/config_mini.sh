# shellcheck shell=bash
# A Llama of 180,800 parameters that learns, from scratch, to predict the next byte of Python's language reference.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export OVERWRITTEN_NUM_LAYERS=4 HIDDEN_SIZE=64 NUM_HEADS=8 NUM_KV_HEADS=4 FFN_SIZE=128
export VOCAB_SIZE=256 SEQ_LENGTH=64
export MINIBS=8 MBS=8 VAL_MBS=16
export LR=0.004 WARMUP_STEPS=20 OPT_LR_DECAY_STEPS=400
export VAL_CHECK_INTERVAL=20 VAL_SAMPLES=64
export WARMUP_TRAIN_STEPS=1
export PRECISION="${PRECISION:-${DEFAULT_PRECISION:=fp32}}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
