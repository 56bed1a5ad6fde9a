# shellcheck shell=bash
# RetinaNet on one node of eight H100, with the hyperparameters of NVIDIA's v4.1 entry. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=retinanet DGXSYSTEM=DGXH100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=32 GRADIENT_STEPS=1 EVALBATCHSIZE=32
export LR=0.000085 WARMUP_EPOCHS=0 WARMUP_FACTOR=0.001 NUMEPOCHS=8 DEFAULT_NUMEPOCHS=8
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NEXP="${NEXP:-${DEFAULT_NEXP:=5}}" WALLTIME_RUNANDTIME=120
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
