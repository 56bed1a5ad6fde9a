# shellcheck shell=bash
# BridgeTower-large on one node of eight A100 with 80 GB, as in Hugging Face's published comparison. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=bridgetower DGXSYSTEM=DGXA100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export MODEL="${MODEL:-${DEFAULT_MODEL:=BridgeTower/bridgetower-large-itm-mlm-itc}}"
export BATCHSIZE=48 GRADIENT_STEPS=1 MAX_SEQ_LENGTH=128
export LR=0.00001 ADAM_EPSILON=1e-8 NUMEPOCHS=5 DEFAULT_NUMEPOCHS=5
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
