# shellcheck shell=bash
# A narrow R-GAT on a generated graph, in which only a paper's neighbours reveal its label.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=rgat DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export HIDDEN_SIZE=64 NUM_CLASSES=16 NEIGHBOURS=5,3,2 VALIDATION_FRAC=0.025
export BATCHSIZE=120 GRADIENT_STEPS=1 VAL_MBS=500 LR=0.003
export NUMEPOCHS="${NUMEPOCHS:-${DEFAULT_NUMEPOCHS:=1}}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
