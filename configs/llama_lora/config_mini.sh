# LoRA on SmolLM2-135M, which learns to summarise the functions of Python's standard library.
export MINI=1 DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1
export NEXP="${NEXP:-3}"
export MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M}"
export MINIBS=1 MBS=1 VAL_MBS=2
export LR=0.001 MAX_STEPS=64 WARMUP_STEPS=0
export VAL_CHECK_INTERVAL=4 SKIP_EVALS=0
export WARMUP_TRAIN_STEPS=1
