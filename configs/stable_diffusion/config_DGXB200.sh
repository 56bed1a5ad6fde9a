# shellcheck shell=bash
# Stable Diffusion v2 on one node of eight B200, with the hyperparameters of NVIDIA's v5.0 entry. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=stable_diffusion DGXSYSTEM=DGXB200 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=32 GRADIENT_STEPS=1
export BASE_LR=2.8e-7 WARMUP_STEPS=1000 MAX_STEPS=10000
export SHARDING="${SHARDING:-optimizer}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=135
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
