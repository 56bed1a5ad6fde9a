# shellcheck shell=bash
# Llama 2 70B LoRA on one node of eight H100, with the hyperparameters and layout of NVIDIA's v4.0 entry.
# Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=DGXH100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export MINIBS=4 MBS=1
export TP=4
export FP8=1 FP8_ACT="${FP8_ACT:-1}"
export TP_COMM_OVERLAP="${TP_COMM_OVERLAP:-1}"
export LR=0.0005 MAX_STEPS=896 WARMUP_STEPS=0
export TORCH_NCCL_HIGH_PRIORITY="${TORCH_NCCL_HIGH_PRIORITY:-1}" NCCL_MIN_CTAS="${NCCL_MIN_CTAS:-32}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=150
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
