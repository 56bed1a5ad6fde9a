# shellcheck shell=bash
# Llama 3.1 405B on 512 GB200, with the batch and layout of NVIDIA's v5.1 entry. Set DATADIR and MODEL.
# The rules derive the schedule from the global batch. TP_PP_DP_MAPPING keeps a replica's 64 GPUs in one rack.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=GB200x512_405b DGXNNODES=128 DGXNGPU=4 SEGMENT=16 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=405b MINIBS=144 MBS=1 MAX_STEPS=500
export TP=4 PP=8 CP=2 INTERLEAVED_PIPELINE=8 TP_PP_DP_MAPPING=1
export SHARDING=optimizer
export FP8=1
export FP8_KEEP_TRANSPOSE="${FP8_KEEP_TRANSPOSE:-1}"
export TP_COMM_OVERLAP="${TP_COMM_OVERLAP:-1}"
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
[ -n "${PYTORCH_CUDA_ALLOC_CONF-}${PYTORCH_ALLOC_CONF-}" ] || export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=720
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
