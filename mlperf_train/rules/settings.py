"""Classify our settings for comparing runs. Runs that differ in a setting not listed here cannot share a score."""

# These may differ between the runs of one set. The number of workers matters only to a score by throughput.
INCIDENTAL = {"SEED", "NEXP", "LOGDIR", "SAVE_DIR", "MLPERF_SUBMITTER", "MLPERF_STATUS", "MLPERF_RULESET", "BENCHMARK"}
INCIDENTAL |= {"ENERGY", "CHECK_FAST_PATHS", "CLEAR_CACHES", "WARMUP_TRAIN_STEPS", "NUM_WORKERS", "TENSORBOARD"}
INCIDENTAL |= {"CHECKPOINT_DIR"}

# These are paths and URLs. A log has digests of their contents, and no output shows the paths themselves.
PLACES = {"DATADIR", "EVALDIR", "MODEL", "TOKENIZER_PATH"}

# Different values of these can mean the same, such as a default and its value, so logs state the value that was used.
LOGGED_AS_USED = {"MINI", "TARGET", "DEVICE", "HPU_MODE", "PRECISION", "DGXNNODES", "DGXNGPU", "DGXSYSTEM"}
LOGGED_AS_USED |= {"FP8_PROVIDER", "FP8_RECIPE", "OPTIMIZER", "DECODER", "BASE_LR", "CLIP_TARGET"}
LOGGED_AS_USED |= {"LR", "MIN_LR", "MAX_STEPS", "WARMUP_STEPS", "OPT_LR_DECAY_STEPS", "VAL_SAMPLES"}

MODEL_SIZES = {"OVERWRITTEN_NUM_LAYERS", "HIDDEN_SIZE", "NUM_HEADS", "NUM_KV_HEADS", "FFN_SIZE", "VOCAB_SIZE"}
MODEL_SIZES |= {"MODEL_SIZE", "RESNET_DEPTH", "RESNET_WIDTH"}
MODEL_SIZES |= {"RESNEXT_DEPTH", "RESNEXT_GROUPS", "RESNEXT_STEM", "PYRAMID_WIDTH", "ANCHOR_SIZE"}
MODEL_SIZES |= {"TRAINABLE_BACKBONE_LAYERS", "EMBEDDING_DIM", "MAX_TABLE_ROWS", "NUM_CLASSES"}
# The records `model` and `schedule` state these as used. For a log without those records, its resolved config has them.
IN_MODEL_OR_SCHEDULE = MODEL_SIZES | {"VAL_CHECK_INTERVAL", "SKIP_EVALS", "EVAL_ITER_SAMPLES", "EVAL_PERIOD"}
IN_MODEL_OR_SCHEDULE |= {"EVALS_PER_EPOCH", "CHECKPOINT_STEPS", "NORM_GROUPS"}
