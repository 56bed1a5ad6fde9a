# shellcheck shell=bash
# A narrow ResNet-14 on scikit-learn's digits. With DATADIR it trains on any folder with one subfolder for each class.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=resnet DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export RESNET_DEPTH=14 RESNET_WIDTH=16
export IMAGE_SIZE=32 CROP_MIN_AREA=0.6 FLIP=0
export BATCHSIZE=64 GRADIENT_STEPS=1
export LR=2 WD=0.00005 WARMUP_EPOCHS=1
export NUMEPOCHS="${NUMEPOCHS:-${DEFAULT_NUMEPOCHS:=12}}"
export EVAL_OFFSET=0 EVAL_PERIOD=1
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
