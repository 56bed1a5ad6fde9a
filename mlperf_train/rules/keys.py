"""Tell the log keys that describe a run's setup from measurements and incidental details."""

import re
from functools import cache

# Submitters name their keys freely, so a key is recognised by the words in it.
_DESCRIBING = re.compile(
    r"(^|_)(opt|optimizer|lars|lamb|adamw?|lora|lr|learning_rate|scheduler|momentum|decay|warmup|epsilon|clip"
    r"|batch|batchnorm|accumulation|dropout|smoothing|augment|perturbaton|oversampling|moe|precision|dtype|parallelism"
    r"|model|network|layers|heads|hidden|vocab|tokenizer|dataset|length|seq|image|shape|candidates|target"
    r"|max_(steps|samples|epochs)|planned_steps|init_checkpoint|starting_weights|evaluation_frequency"
    r"|(train|eval)_samples|number_of|accelerators?|gpus?|world_size)(_|$)"
)
_INCIDENTAL_KEY = re.compile(
    r"(^|_)(seed|path|dir|file|filename|url|id|uuid|host|hostname|time|timing|duration|memory|reached|saved?|sec"
    r"|current|actual|abs|loss)(_|$)"
)
# The two patterns above miss these hyperparameters of MLCommons' rule files, or take them for measurements.
_HYPERPARAMETER = re.compile(
    r"\w+_(loss_weight|loss_coeff)|fape_loss_\w+_weight|data_spec_augment_time_\w+|data_(train_)?num_buckets"
    r"|data_train_max_duration|max_(extra_msa|msa_clusters|templates)|num_recycling_iters|train_sequence_crop_size"
    r"|(swa|templates)_enabled|generation_\w+_rollout_\w+|num_(generations_per_prompt|prompts_per_step)"
)


@cache
def describes_setup(key: str) -> bool:
    name = key.lower()
    return bool(_HYPERPARAMETER.fullmatch(name) or (_DESCRIBING.search(name) and not _INCIDENTAL_KEY.search(name)))
