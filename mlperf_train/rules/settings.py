"""What our settings say about a run. Runs that differ in a setting which is not listed here are unlike."""

# They may differ between the runs of one set. The workers matter only to a score by throughput.
INCIDENTAL = {"SEED", "NEXP", "LOGDIR", "SAVE_DIR", "MLPERF_SUBMITTER", "MLPERF_STATUS", "BENCHMARK"}
INCIDENTAL |= {"ENERGY", "CLEAR_CACHES", "WARMUP_TRAIN_STEPS", "NUM_WORKERS"}

# Paths and addresses. A log has digests of what they lead to, and no output shows them.
PLACES = {"DATADIR", "EVALDIR", "MODEL"}

# Several spellings mean the same, such as a default and its value, so every log states what the run used.
LOGGED_AS_USED = {"MINI", "TARGET", "DEVICE", "HPU_MODE", "PRECISION", "DGXNNODES", "DGXNGPU", "DGXSYSTEM"}
LOGGED_AS_USED |= {"FP8_PROVIDER", "FP8_RECIPE", "OPTIMIZER", "DECODER"}
LOGGED_AS_USED |= {"LR", "MIN_LR", "MAX_STEPS", "WARMUP_STEPS", "OPT_LR_DECAY_STEPS", "VAL_SAMPLES"}

MODEL_SIZES = {"OVERWRITTEN_NUM_LAYERS", "HIDDEN_SIZE", "NUM_HEADS", "NUM_KV_HEADS", "FFN_SIZE", "VOCAB_SIZE"}
MODEL_SIZES |= {"MODEL_SIZE", "RESNET_DEPTH", "RESNET_WIDTH"}
# Likewise, in the records `model` and `schedule`. A log without those has these settings in its resolved config.
IN_MODEL_OR_SCHEDULE = MODEL_SIZES | {"VAL_CHECK_INTERVAL", "SKIP_EVALS", "EVAL_ITER_SAMPLES", "EVAL_PERIOD"}
