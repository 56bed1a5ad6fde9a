# shellcheck shell=bash
# Stable Diffusion v2 on one node of eight Gaudi2, with the reference's hyperparameters. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=stable_diffusion DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export BATCHSIZE=32 GRADIENT_STEPS=2
export BASE_LR=2.8e-7 WARMUP_STEPS=1000 MAX_STEPS=10000
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=420
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
