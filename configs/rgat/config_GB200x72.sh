# shellcheck shell=bash
# R-GAT on the 72 GB200 of one rack, with the batch of NVIDIA's v5.0 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=rgat DGXSYSTEM=GB200x72 DGXNNODES=18 DGXNGPU=4 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=1024 GRADIENT_STEPS=1 LR=0.003
export FEATURE_DTYPE="${FEATURE_DTYPE:-fp8}" FEATURE_MEMORY="${FEATURE_MEMORY:-device}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=30
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
