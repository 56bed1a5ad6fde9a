# shellcheck shell=bash
# R-GAT on one node of eight B200, with the batch and rate of NVIDIA's v5.0 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=rgat DGXSYSTEM=DGXB200 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
# One micro-batch of 4096 seeds may not fit beside the features.
export BATCHSIZE=4096 GRADIENT_STEPS=2 VAL_MBS=1024 LR=0.002
export FEATURE_DTYPE="${FEATURE_DTYPE:-fp8}" FEATURE_MEMORY="${FEATURE_MEMORY:-device}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=45
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
