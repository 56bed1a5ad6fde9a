# shellcheck shell=bash
# RetinaNet on 18 nodes of four GB200, with the hyperparameters of NVIDIA's v5.0 entry. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=retinanet DGXSYSTEM=GB200x72 DGXNNODES=18 DGXNGPU=4 SEGMENT=18 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=4 GRADIENT_STEPS=1 EVALBATCHSIZE=32
export LR=0.0001 WARMUP_EPOCHS=1 WARMUP_FACTOR=0.001 NUMEPOCHS=8 DEFAULT_NUMEPOCHS=8
export GRADIENT_REDUCTION="${GRADIENT_REDUCTION:-bf16}"
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NEXP="${NEXP:-${DEFAULT_NEXP:=5}}" WALLTIME_RUNANDTIME=40
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
