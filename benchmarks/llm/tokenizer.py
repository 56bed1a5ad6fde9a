"""Find and use the tokenizer.json with which `prepare` turns text into tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import tokenizers

from mlperf_train.errors import InputError, reading
from mlperf_train.weights.checkpoint import read_json

T = TypeVar("T")

TOKENIZER_FILE, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_FOLDERS = (".", "tokenizer", "context/nemo_tokenizer")
_USUAL_ENDS = ("</s>", "<|end_of_text|>", "<|endoftext|>")
_BATCH_CHARACTERS = 1 << 19  # The tokenizer needs about 100 bytes for each.
_BATCH_TEXTS = 2048


@dataclass(frozen=True)
class Tokenizer:
    """It is loaded on first use, so that it can be sent to other processes before that."""

    path: Path

    def files(self) -> list[Path]:
        """Return the files on which its tokens depend."""
        return [self.path, *filter(Path.is_file, [self.path.with_name(TOKENIZER_CONFIG)])]

    @cached_property
    def loaded(self) -> tokenizers.Tokenizer:
        with reading(self.path):
            tokenizer = tokenizers.Tokenizer.from_str(self.path.read_text("utf-8-sig"))
        tokenizer.no_padding()  # The file keeps the settings of the last call before it was saved.
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def size(self) -> int:
        return max(self.loaded.get_vocab().values(), default=0) + 1

    @cached_property
    def end(self) -> int | None:
        """The token that ends a text, if there is one."""
        named = read_json(self.files()[1]).get("eos_token") if self.files()[1:] else None
        names = (named.get("content") if isinstance(named, dict) else named, *_USUAL_ENDS)
        found = (self.loaded.token_to_id(name) for name in names if isinstance(name, str))
        return next((token for token in found if token is not None), None)


def tokenizer_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / inner / TOKENIZER_FILE for inner in _FOLDERS)), None)


def chosen_tokenizer(path: Path | None) -> Path | None:
    """Return the file that TOKENIZER_PATH names, if it is set."""
    if path and not (found := path if path.is_file() else tokenizer_in(path)):
        raise InputError(f"TOKENIZER_PATH={path} is neither a {TOKENIZER_FILE} nor a folder that has one")
    return found if path else None


def batches(items: Iterable[tuple[T, str]]) -> Iterator[tuple[list[T], list[str]]]:
    """Group texts, each with a tag, into batches that the tokenizer spreads over its threads."""
    tags, texts, size = [], [], 0
    for tag, text in items:
        tags.append(tag)
        texts.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS or len(texts) == _BATCH_TEXTS:
            yield tags, texts
            tags, texts, size = [], [], 0
    if texts:
        yield tags, texts
