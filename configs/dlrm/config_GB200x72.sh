# shellcheck shell=bash
# DLRM-DCNv2 on one rack of 72 GB200. Set DATADIR.
# It keeps the global batch of eight GPUs: the busiest table's ranks set the pace, and a larger one needs more samples.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=dlrm DGXSYSTEM=GB200x72 DGXNNODES=18 DGXNGPU=4 SEGMENT=18 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=768 GRADIENT_STEPS=1 VAL_MBS=16384
export LR=0.004
export GRADIENT_REDUCTION="${GRADIENT_REDUCTION:-bf16}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=30
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
