# shellcheck shell=bash
# DLRM-DCNv2 on one node of eight Gaudi2. Intel has no entry, so the hyperparameters are NVIDIA's. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=dlrm DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=eager
export BATCHSIZE=6912 GRADIENT_STEPS=1 VAL_MBS=16384
export LR=0.004
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=240
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
