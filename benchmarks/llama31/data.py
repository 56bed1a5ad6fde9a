"""Choose the token files that a run reads, and their order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama31.settings import SIZES, Llama31Settings
from mlperf_train.benchmarks.llm.token_files import divide, marks_of, only_split, report_unused
from mlperf_train.data.formats.megatron import TokenShard, paired_path, token_shard
from mlperf_train.data.listing import existing_datadir, files_under, listed
from mlperf_train.data.split import Split
from mlperf_train.errors import InputError

ADVICE = (
    "MLCommons hosts C4 ready tokenized, once for each model size: see small_llm_pretraining (8B) and "
    "large_language_model_pretraining (405B) in https://github.com/mlcommons/training. DATADIR must hold Megatron "
    ".bin and .idx pairs: one or more with `train` in the name, and one or more with `val`. Or it holds raw C4, text "
    "files or JSON lines, which `prepare` tokenizes."
)

_TRAINING = {
    "8b": ["c4-train.en_6_text_document.idx"],
    "405b": ["c4-train.en_6_text_document.idx", "c4-train.en_7_text_document.idx"],
}
_VALIDATION = "c4-validation-91205-samples.en_text_document.idx"


def find_shards(settings: Llama31Settings, datadir: Path | None) -> tuple[list[TokenShard], list[TokenShard]]:
    """Return the training and validation shards, each limited to the samples that a run uses."""
    datadir = existing_datadir(datadir, ADVICE)
    marks = marks_of(_indexes(datadir, settings.model_size))
    training, validation = divide([(path, only_split(path, splits)) for path, splits in marks.items()])
    if not training or not validation:
        raise InputError(f"{datadir} holds no {'*val*' if training else '*train*'}.idx. {ADVICE}")
    training = _official_subset(training, _TRAINING["405b"], _TRAINING[settings.model_size])
    validation = _official_subset(validation, [_VALIDATION], [_VALIDATION])
    train, held_out = (_shards(paths, settings.seq_length) for paths in (training, validation))
    _reject_two_tokenizers(train + held_out, settings.sizes["vocabulary"])
    if training[0].name in _TRAINING["405b"]:
        # Comparing the documents of C4 would take minutes, and the result is known.
        train = [replace(shard, compares_documents=False) for shard in train]
    return _balanced(train), _first_samples(held_out, settings.evaluation_samples)


def blend(shards: Sequence[TokenShard], seed: int) -> Split:
    """Return the training split, with each shard's documents shuffled by `seed`."""
    streams = map(np.random.default_rng, np.random.SeedSequence(seed, spawn_key=(1,)).spawn(len(shards)))
    return Split([shard.shuffled(stream) for shard, stream in zip(_balanced(shards), streams, strict=True)])


def _balanced(shards: Sequence[TokenShard]) -> list[TokenShard]:
    """Cut 405B's two official files to the same number of samples, as the rules do. Other files are used in full."""
    if [shard.index_path.name for shard in shards] != _TRAINING["405b"]:
        return list(shards)
    return [replace(shard, count=min(each.count for each in shards)) for shard in shards]


def _indexes(datadir: Path, size: str) -> list[Path]:
    """Return the index paths. A .bin beside them implies its .idx, so that a missing index is reported."""
    others = [datadir / other for other in SIZES if other != size]
    files = [path for path in files_under(datadir) if not any(map(path.is_relative_to, others))]
    indexes, tokens = ({path for path in files if path.suffix.lower() == suffix} for suffix in (".idx", ".bin"))
    folders = {datadir, *(path.parent for path in indexes)}
    indexes |= {paired_path(path) for path in tokens if path.parent in folders}
    own = {path for path in indexes if path.is_relative_to(datadir / size)} or indexes
    strays = [path for path in sorted(tokens) if path.parent not in folders]
    report_unused({f"only {datadir / size} is read": sorted(indexes - own), "no .idx file": strays})
    return sorted(own)


def _official_subset(paths: list[Path], known: list[str], wanted: list[str]) -> list[Path]:
    """Keep only `wanted` if `paths` are from MLCommons' download, which holds more files than the rules use."""
    folders = sorted({path.parent for path in paths if path.name in known})
    if not folders:
        return paths
    if len(folders) > 1:
        raise InputError(f"C4's files are in several folders: {listed(folders)}. Set DATADIR to one of them.")
    picked = [folders[0] / name for name in wanted]
    report_unused({"the rules use other files of C4": [path for path in paths if path not in picked]})
    return picked


def _shards(paths: list[Path], length: int) -> list[TokenShard]:
    shards = [token_shard(path, length) for path in paths]
    if not any(shard.count for shard in shards):
        largest = max(shards, key=lambda shard: shard.tokens)
        raise InputError(f"{largest.path} holds {largest.tokens:,} tokens, but one sample needs {length + 1:,}")
    report_unused({f"one sample needs {length + 1:,} tokens": [shard.path for shard in shards if not shard.count]})
    return [shard for shard in shards if shard.count]


def _reject_two_tokenizers(shards: list[TokenShard], vocabulary: int) -> None:
    """Detect files from different tokenizers. Megatron chooses the token type from the vocabulary size."""
    narrow, *_, wide = sorted(shards, key=lambda shard: np.iinfo(shard.token_type).max)
    if np.iinfo(narrow.token_type).max < vocabulary - 1 <= np.iinfo(wide.token_type).max:
        raise InputError(
            f"{wide.path} holds {wide.token_type} tokens, but {narrow.path} holds {narrow.token_type}, which is too "
            f"small for a vocabulary of {vocabulary:,}. Make all files with one tokenizer."
        )


def _first_samples(shards: list[TokenShard], wanted: int) -> list[TokenShard]:
    """Take `wanted` samples from the starts of the files, in proportion to the files' sizes."""
    ends = np.cumsum([0, *(shard.count for shard in shards)])
    if ends[-1] < wanted:
        names = listed([shard.path for shard in shards])
        raise InputError(f"the validation set ({names}) holds {ends[-1]} samples, fewer than VAL_SAMPLES={wanted}")
    counts = np.diff(ends * wanted // ends[-1]).tolist()
    cut = [replace(shard, count=count) for shard, count in zip(shards, counts, strict=True)]
    report_unused({f"VAL_SAMPLES={wanted} takes no sample from them": [shard.path for shard in cut if not shard.count]})
    return [shard for shard in cut if shard.count]
