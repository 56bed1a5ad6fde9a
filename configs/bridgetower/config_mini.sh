# shellcheck shell=bash
# A small BridgeTower from random weights, on scikit-learn's digits with captions made from their labels.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=bridgetower DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export BATCHSIZE=48 GRADIENT_STEPS=1 MAX_SEQ_LENGTH=16
export LR=0.001 WARMUP_STEPS=10 EVAL_PERIOD=1
export NUMEPOCHS="${NUMEPOCHS:-${DEFAULT_NUMEPOCHS:=8}}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
