# shellcheck shell=bash disable=SC1091
# Llama 3.1 8B on one node of eight H100. Needs DATADIR.
# No entry has this system, so the hyperparameters are those of the convergence point at a global batch of 16.
[ ! -f "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh" ] ||
    source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"
! command -v mlperf_train_reset >/dev/null || mlperf_train_reset
export BENCHMARK=llama31 DGXSYSTEM=DGXH100_8b DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=2 MBS=1
export SHARDING=fsdp
export FP8=1
export LR=0.0004 WARMUP_STEPS=16
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=900
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
