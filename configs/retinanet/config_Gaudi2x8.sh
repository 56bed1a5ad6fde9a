# shellcheck shell=bash
# RetinaNet on one node of eight Gaudi2. Set DATADIR and MODEL.
# Intel made no entry, so these are the hyperparameters of the reference's runs.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=retinanet DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export BATCHSIZE=32 GRADIENT_STEPS=1 EVALBATCHSIZE=32
export LR=0.0001 WARMUP_EPOCHS=1 WARMUP_FACTOR=0.001 NUMEPOCHS=8 DEFAULT_NUMEPOCHS=8
export NEXP="${NEXP:-${DEFAULT_NEXP:=5}}" WALLTIME_RUNANDTIME=480
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
