# shellcheck shell=bash
# A narrow DLRM-DCNv2 on a generated click log. With DATADIR it trains on your own.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=dlrm DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export BATCHSIZE=256 GRADIENT_STEPS=1 VAL_MBS=2048
export EMBEDDING_DIM=16 LR=0.02 EVALS_PER_EPOCH=10
export NUMEPOCHS="${NUMEPOCHS:-${DEFAULT_NUMEPOCHS:=3}}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
