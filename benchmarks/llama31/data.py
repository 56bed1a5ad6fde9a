"""Which token files a run reads, and in what order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama31.settings import Llama31Settings
from mlperf_train.data.listing import existing_datadir, visible
from mlperf_train.data.megatron import TokenShard, token_shard
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError

ADVICE = (
    "MLCommons hosts C4 ready tokenized, once for each model size: see small_llm_pretraining (8B) and "
    "large_language_model_pretraining (405B) in https://github.com/mlcommons/training. DATADIR must hold Megatron "
    ".bin and .idx pairs: one or more with `train` in the name, and one with `val`."
)

_TRAINING = {
    "8b": ["c4-train.en_6_text_document.idx"],
    "405b": ["c4-train.en_6_text_document.idx", "c4-train.en_7_text_document.idx"],
}
_VALIDATION = "c4-validation-91205-samples.en_text_document.idx"


def find_shards(settings: Llama31Settings, datadir: Path | None) -> tuple[list[TokenShard], TokenShard]:
    """The training shards, and the part of the validation file that is evaluated."""
    datadir = existing_datadir(datadir, ADVICE)
    folder = datadir / settings.model_size if (datadir / settings.model_size).is_dir() else datadir
    # A .bin counts too, so that a missing index is reported and not overlooked.
    names = sorted({f"{path.stem}.idx" for path in visible(folder) if path.suffix in (".idx", ".bin")})
    training = [name for name in names if "train" in name.lower()]
    validation = [name for name in names if "val" in name.lower() and name not in training]
    if not training or not validation:
        raise InputError(f"{folder} holds no {'*val*' if training else '*train*'}.idx. {ADVICE}")
    # MLCommons' downloads hold more files than the rules use.
    training = _TRAINING[settings.model_size] if set(training) & set(_TRAINING["405b"]) else training
    validation = [_VALIDATION] if _VALIDATION in validation else validation
    if len(validation) > 1:
        raise InputError(f"{folder} must hold one validation set, and has {', '.join(validation)}")
    *train, held_out = (token_shard(folder / name, settings.seq_length) for name in training + validation)
    if held_out.count < settings.evaluation_samples:
        raise InputError(
            f"{held_out.path} holds {held_out.count} samples, fewer than VAL_SAMPLES={settings.evaluation_samples}"
        )
    return train, replace(held_out, count=settings.evaluation_samples)


def blend(shards: Sequence[TokenShard], seed: int) -> Split:
    """Each shard's documents in the seed's order, and equally many samples from each."""
    share = min(shard.count for shard in shards)
    streams = np.random.SeedSequence(seed, spawn_key=(1,)).spawn(len(shards))
    shuffled = (shard.shuffled(np.random.default_rng(stream)) for shard, stream in zip(shards, streams, strict=True))
    return Split([replace(shard, count=share) for shard in shuffled])
