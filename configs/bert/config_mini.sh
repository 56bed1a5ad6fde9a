# shellcheck shell=bash disable=SC1091
# A two-layer BERT, trained on from Google's checkpoint, on the prose of Python's language reference.
[ ! -f "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh" ] ||
    source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"
! command -v mlperf_train_reset >/dev/null || mlperf_train_reset
export BENCHMARK=bert DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export MODEL="${MODEL:-${DEFAULT_MODEL:=google/bert_uncased_L-2_H-128_A-2}}"
export BATCHSIZE=32 GRADIENT_STEPS=1
export LR=0.003 MAX_STEPS=384 WARMUP_STEPS=0
export EVAL_ITER_SAMPLES=512
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
