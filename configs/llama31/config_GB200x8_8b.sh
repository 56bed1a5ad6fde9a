# shellcheck shell=bash
# Llama 3.1 8B on two nodes of four GB200, with the hyperparameters of NVIDIA's v5.1 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama31 DGXSYSTEM=GB200x8_8b DGXNNODES=2 DGXNGPU=4 DEVICE="${DEVICE:-cuda}"
export MODEL_SIZE=8b MINIBS=2 MBS=2
export SHARDING=optimizer
export FP8=1 FP8_HEAD="${FP8_HEAD:-1}"
[ -n "${FP4-}" ] || export FP4=1 DEFAULT_FP4=1 FP8_ATTENTION="${FP8_ATTENTION:-1}"
export LR=0.0004 WARMUP_STEPS=16
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=480
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
