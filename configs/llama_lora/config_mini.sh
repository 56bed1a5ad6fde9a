# shellcheck shell=bash
# LoRA on SmolLM2-135M, which learns to summarise the functions of Python's standard library.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=llama_lora DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export MODEL="${MODEL:-${DEFAULT_MODEL:=HuggingFaceTB/SmolLM2-135M}}"
export MINIBS=1 MBS=1 VAL_MBS=2
export LR=0.001 MAX_STEPS=64 WARMUP_STEPS=0
export VAL_CHECK_INTERVAL=4 SKIP_EVALS=0
export WARMUP_TRAIN_STEPS=1
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=30
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
