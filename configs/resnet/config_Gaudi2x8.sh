# shellcheck shell=bash
# ResNet-50 on one node of eight Gaudi2, with the hyperparameters of Intel's v2.1 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=resnet DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export BATCHSIZE=256 GRADIENT_STEPS=1
export LR=9 WD=0.00005 MOM=0.9 WARMUP_EPOCHS=3 NUMEPOCHS=36 DEFAULT_NUMEPOCHS=36
export EVAL_OFFSET=2 EVAL_PERIOD=4
export NEXP="${NEXP:-${DEFAULT_NEXP:=5}}" WALLTIME_RUNANDTIME=120
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
