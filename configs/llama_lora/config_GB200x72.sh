# shellcheck shell=bash
# Llama 2 70B LoRA on a rack of 72 GB200, with the hyperparameters and layout of NVIDIA's v5.1 entry.
# Set DATADIR and MODEL. Each GPU holds the whole base model in FP8, and an eighth of each sequence.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=GB200x72 DGXNNODES=18 DGXNGPU=4 SEGMENT=2 DEVICE="${DEVICE:-cuda}"
export MINIBS=1 MBS=1
export CP=8
export FP8=1 FP8_ACT=1
export FP8_KEEP_TRANSPOSE="${FP8_KEEP_TRANSPOSE:-1}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export LR=0.0005 MAX_STEPS=800 WARMUP_STEPS=0
export TORCH_NCCL_HIGH_PRIORITY="${TORCH_NCCL_HIGH_PRIORITY:-1}" NCCL_MIN_CTAS="${NCCL_MIN_CTAS:-32}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=45
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
