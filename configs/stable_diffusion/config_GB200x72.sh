# shellcheck shell=bash
# Stable Diffusion v2 on 72 GB200 of one rack, with the hyperparameters of Dell's v5.0 entry. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=stable_diffusion DGXSYSTEM=GB200x72 DGXNNODES=18 DGXNGPU=4 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=8 GRADIENT_STEPS=1
export BASE_LR=2.04e-7 WARMUP_STEPS=1000 MAX_STEPS=5334
export SHARDING="${SHARDING:-optimizer}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=50
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
