# shellcheck shell=bash
# A small UNet learns to draw the figure, in the two colours, that a caption names.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=stable_diffusion DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export BATCHSIZE=32 GRADIENT_STEPS=1
export BASE_LR=0.00005 WARMUP_STEPS=20 MAX_STEPS=500 CHECKPOINT_STEPS=100
export SAMPLING_STEPS=10 GUIDANCE=2
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
