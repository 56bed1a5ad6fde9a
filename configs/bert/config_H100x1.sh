# shellcheck shell=bash
# BERT-large on one H100. Accumulation gives the global batch of NVIDIA's v4.0 entry for eight GPUs.
# Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=bert DGXSYSTEM=H100x1 DGXNNODES=1 DGXNGPU=1 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=768 GRADIENT_STEPS=8
export LR=0.00096 MAX_STEPS=3680 WARMUP_STEPS=0 START_WARMUP_STEP=0
export OPT_LAMB_BETA_1=0.60466 OPT_LAMB_BETA_2=0.85437 WEIGHT_DECAY_RATE=0.1
export SHARDING="${SHARDING:-optimizer}"
export FP8="${FP8:-1}" PACKED_ROWS="${PACKED_ROWS:-1}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NCCL_GRAPH_REGISTER="${NCCL_GRAPH_REGISTER:-0}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=300
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
