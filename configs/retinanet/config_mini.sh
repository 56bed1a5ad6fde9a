# shellcheck shell=bash
# A narrow RetinaNet that finds handwritten digits. With DATADIR it trains on any data set in COCO's format.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=retinanet DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1 MINI=1
export RESNEXT_DEPTH=14 RESNEXT_GROUPS=4 RESNEXT_STEM=16 PYRAMID_WIDTH=32 TRAINABLE_BACKBONE_LAYERS=5
export IMAGE_SIZE=64 ANCHOR_SIZE=16 FLIP=0
export BATCHSIZE=16 GRADIENT_STEPS=1 EVALBATCHSIZE=50
export LR=0.001 WARMUP_EPOCHS=1 WARMUP_FACTOR=0.1
export NUMEPOCHS="${NUMEPOCHS:-${DEFAULT_NUMEPOCHS:=15}}"
export NEXP="${NEXP:-${DEFAULT_NEXP:=3}}" WALLTIME_RUNANDTIME=15
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
