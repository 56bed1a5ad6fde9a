# shellcheck shell=bash
# Llama 3.1 8B on a rack of 72 GB200, with the hyperparameters and layout of NVIDIA's v5.1 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=GB200x72_8b DGXNNODES=18 DGXNGPU=4 SEGMENT=18 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=1 MBS=1
export CP=2 SHARDING=optimizer
export FP8=1 FP8_HEAD="${FP8_HEAD:-1}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export LR=0.0008 WARMUP_STEPS=96
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=120
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
