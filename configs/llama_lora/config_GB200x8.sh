# shellcheck shell=bash
# Llama 2 70B LoRA on two nodes of four GB200, with the hyperparameters and layout of NVIDIA's v5.1 entry.
# Set DATADIR and MODEL. Each GPU holds the whole base model in FP4 and later in FP8, and half of each sequence.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=GB200x8 DGXNNODES=2 DGXNGPU=4 DEVICE="${DEVICE:-cuda}"
export MINIBS=2 MBS=1
export CP=2
export FP8=1 FP8_ACT=1
[ -n "${FP4-}" ] || export FP4=1 DEFAULT_FP4=1 FP8_ATTENTION="${FP8_ATTENTION:-1}" FP4_STEPS="${FP4_STEPS:-349}"
export LR=0.0006 MAX_STEPS=700 WARMUP_STEPS=0
export TORCH_NCCL_HIGH_PRIORITY="${TORCH_NCCL_HIGH_PRIORITY:-1}" NCCL_MIN_CTAS="${NCCL_MIN_CTAS:-32}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=90
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
