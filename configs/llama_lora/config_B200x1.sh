# shellcheck shell=bash
# Llama 2 70B LoRA on one B200. Accumulation gives the global batch of NVIDIA's v5.0 entry for eight GPUs.
# Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=B200x1 DGXNNODES=1 DGXNGPU=1 DEVICE="${DEVICE:-cuda}"
export MINIBS=8 MBS=1
export FP8=1 FP8_ACT=1
export LR=0.00055 MAX_STEPS=800 WARMUP_STEPS=0
export TORCH_NCCL_HIGH_PRIORITY="${TORCH_NCCL_HIGH_PRIORITY:-1}" NCCL_MIN_CTAS="${NCCL_MIN_CTAS:-32}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=480
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
