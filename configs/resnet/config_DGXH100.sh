# shellcheck shell=bash
# ResNet-50 on one node of eight H100, with the hyperparameters of NVIDIA's v4.0 entry. Set DATADIR.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=resnet DGXSYSTEM=DGXH100 DGXNNODES=1 DGXNGPU=8 DEVICE="${DEVICE:-cuda}"
export BATCHSIZE=400 GRADIENT_STEPS=1
export LR=11 WD=0.00005 MOM=0.9 WARMUP_EPOCHS=2 NUMEPOCHS=37 DEFAULT_NUMEPOCHS=37
export EVAL_OFFSET=2 EVAL_PERIOD=4
[ -n "${CUDA_GRAPHS-}" ] || export CUDA_GRAPHS=1 DEFAULT_CUDA_GRAPHS=1
export NEXP="${NEXP:-${DEFAULT_NEXP:=5}}" WALLTIME_RUNANDTIME=120
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
