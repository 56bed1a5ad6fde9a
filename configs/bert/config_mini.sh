# A two-layer BERT, trained on from Google's checkpoint, on the prose of Python's language reference.
export MINI=1 DGXSYSTEM=mini DGXNNODES=1 DGXNGPU=1
export NEXP="${NEXP:-3}"
export MODEL="${MODEL:-google/bert_uncased_L-2_H-128_A-2}"
export BATCHSIZE=32 GRADIENT_STEPS=1
export LR=0.003 MAX_STEPS=384 WARMUP_STEPS=0
export EVAL_ITER_SAMPLES=512
