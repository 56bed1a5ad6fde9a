# shellcheck shell=bash
# Llama 3.1 8B on 512 GB200, with the hyperparameters and layout of NVIDIA's v5.1 entry. Set DATADIR.
# The optimizer is sharded inside each segment of 64 GPUs, so that the weights are gathered over NVLink.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=GB200x512_8b DGXNNODES=128 DGXNGPU=4 SEGMENT=16 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=1 MBS=1
export TP=2 CP=4 SHARDING=optimizer SHARD_SIZE=32
export FP8=1 FP8_HEAD="${FP8_HEAD:-1}"
export TP_COMM_OVERLAP="${TP_COMM_OVERLAP:-1}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export LR=0.0008 WARMUP_STEPS=64
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=60
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
