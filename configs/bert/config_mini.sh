# shellcheck shell=bash
# A two-layer BERT that starts from Google's checkpoint and trains on the text of Python's language reference.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=bert DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export MODEL="${MODEL:-${DEFAULT_MODEL:=google/bert_uncased_L-2_H-128_A-2}}"
export BATCHSIZE=32 GRADIENT_STEPS=1
export LR=0.003 MAX_STEPS=384 WARMUP_STEPS=0
export EVAL_ITER_SAMPLES=512
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
