# shellcheck shell=bash
# Llama 3.1 8B on one node of eight H100. Set DATADIR.
# No entry uses this system, so the hyperparameters come from the reference convergence point for a global batch of 16.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=DGXH100_8b DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=2 MBS=1
export SHARDING=optimizer
export FP8=1 FP8_HEAD="${FP8_HEAD:-1}"
export LR=0.0004 WARMUP_STEPS=16
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=900
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
