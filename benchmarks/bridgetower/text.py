"""RoBERTa's byte-level tokenizer, from a checkpoint's files or with no merges at all."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mlperf_train.benchmarks.bridgetower.model import BridgeTowerShape
from mlperf_train.errors import InputError, reading

_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_BYTES = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
BYTE_VOCABULARY = len(_BYTES)


def read_tokenizer(folder: Path, shape: BridgeTowerShape) -> Tokenizer:
    whole, vocabulary, merges = (folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt"))
    if whole.is_file():
        with reading(whole):
            tokenizer = Tokenizer.from_str(whole.read_text(encoding="utf-8-sig"))
    elif vocabulary.is_file() and merges.is_file():
        with reading(f"{vocabulary} and {merges.name}", vocabulary, merges):
            tokenizer = _roberta(models.BPE.from_file(str(vocabulary), str(merges)))
    else:
        raise InputError(f"{folder} has no tokenizer: it needs tokenizer.json, or vocab.json and merges.txt")
    if (size := tokenizer.get_vocab_size()) > shape.vocabulary:
        raise InputError(f"the tokenizer in {folder} has {size:,} tokens, but the model has {shape.vocabulary:,}")
    if tokenizer.token_to_id("<pad>") != shape.pad_token or not tokenizer.num_special_tokens_to_add(False):
        raise InputError(f"the tokenizer in {folder} must begin a text with <s>, and have <pad> as {shape.pad_token}")
    return tokenizer


def byte_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per byte, for a model that starts from random weights."""
    return _roberta(models.BPE({token: index for index, token in enumerate(_BYTES)}, []))


def truncating(tokenizer: Tokenizer, length: int) -> Tokenizer:
    """Return a copy that truncates to `length`. Padding is off, since it starts threads that a forked worker lacks."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.enable_truncation(length)
    copy.no_padding()
    return copy


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "RobertaTokenizer"}) + "\n")


def _roberta(model: models.BPE) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    end, start = ((token, tokenizer.get_vocab()[token]) for token in ("</s>", "<s>"))
    tokenizer.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=False)
    return tokenizer
