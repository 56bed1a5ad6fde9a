# Llama 2 70B LoRA on one node of eight B200, with the hyperparameters of NVIDIA's v5.0 entry. Needs DATADIR and MODEL.
# Each GPU holds the whole base in bf16 (138 GB), which leaves no room to keep activations.
export DGXSYSTEM=DGXB200 DGXNNODES=1 DGXNGPU=8
export NEXP="${NEXP:-10}"
export MINIBS=1 MBS=1 RECOMPUTE=1
export LR=0.00055 MAX_STEPS=800 WARMUP_STEPS=0
