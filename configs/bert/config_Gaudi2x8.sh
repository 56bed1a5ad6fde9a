# shellcheck shell=bash
# BERT-large on one node of eight Gaudi2, with the hyperparameters of Intel's v2.1 entry. Set DATADIR and MODEL.
{ command source "$(dirname "${BASH_SOURCE[0]}")/../mlperf_train_reset.sh"; mlperf_train_reset; } 2>/dev/null || true
export BENCHMARK=bert DGXSYSTEM=Gaudi2x8 DGXNNODES=1 DGXNGPU=8 DEVICE=hpu HPU_MODE=lazy
export BATCHSIZE=56 GRADIENT_STEPS=1
export LR=0.000425 MAX_STEPS=6700 WARMUP_STEPS=0 START_WARMUP_STEP=0
export OPT_LAMB_BETA_1=0.9 OPT_LAMB_BETA_2=0.999 WEIGHT_DECAY_RATE=0.01
export NEXP="${NEXP:-${DEFAULT_NEXP:=10}}" WALLTIME_RUNANDTIME=90
export WALLTIME=$((5 + NEXP * (WALLTIME_RUNANDTIME + 5)))
