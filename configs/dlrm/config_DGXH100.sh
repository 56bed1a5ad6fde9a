# shellcheck shell=bash
# DLRM-DCNv2 on one node of eight H100, with the hyperparameters of NVIDIA's v4.1 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=dlrm DGXSYSTEM=DGXH100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=6912 GRADIENT_STEPS=1 VAL_MBS=65536
export LR=0.004
export GRADIENT_REDUCTION="${GRADIENT_REDUCTION:-bf16}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=40
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
