# shellcheck shell=bash
# Llama 3.1 8B on one B200. Accumulation gives the global batch of Nebius's v5.1 entry for eight GPUs. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=B200x1_8b DGXNNODES=1 DGXNGPU=1 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=16 MBS=1
export SHARDING=optimizer # On one GPU, this casts the weights once in a step and not for each micro-batch.
export FP8=1 FP8_HEAD="${FP8_HEAD:-1}"
export LR=0.0004 WARMUP_STEPS=16
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
[ -n "${PYTORCH_CUDA_ALLOC_CONF-}${PYTORCH_ALLOC_CONF-}" ] || export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=4320
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
