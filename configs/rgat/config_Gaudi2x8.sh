# shellcheck shell=bash
# R-GAT on one node of eight Gaudi2, with the rate of the reference runs at this batch. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=rgat DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export BATCHSIZE=512 GRADIENT_STEPS=1 LR=0.001
export FEATURE_DTYPE="${FEATURE_DTYPE:-fp8}" FEATURE_MEMORY="${FEATURE_MEMORY:-host}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=240
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
