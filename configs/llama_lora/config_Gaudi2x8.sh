# shellcheck shell=bash
# Llama 2 70B LoRA on one node of eight Gaudi2, with the hyperparameters, sharding and FP8 of Intel's v4.0 entry.
# Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export MINIBS=1 MBS=1
export SHARDING=zero3 RECOMPUTE=1 FP8=1
export LR=0.0004 MAX_STEPS=1024 WARMUP_STEPS=0
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=300
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
