# shellcheck shell=bash
# R-GAT on one node of eight H100, with the batch and rate of NVIDIA's v4.1 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=rgat DGXSYSTEM=DGXH100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=2048 GRADIENT_STEPS=1 VAL_MBS=1024 LR=0.002
export FEATURE_DTYPE="${FEATURE_DTYPE:-fp8}" FEATURE_MEMORY="${FEATURE_MEMORY:-host}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=60
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
