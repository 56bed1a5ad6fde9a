"""Tokenize some documents into a piece: a folder with one Megatron pair for each file that they will be joined into."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llm.tokenizer import Tokenizer, batches
from mlperf_train.data.formats.documents import text_bytes
from mlperf_train.data.formats.megatron import AddDocuments, read_token_blocks, token_type_for, token_writer
from mlperf_train.data.listing import visible
from mlperf_train.errors import InputError
from mlperf_train.parallel.placement import Placement

BYTE_VOCABULARY = 256
Documents = Callable[[], Iterable[tuple[str, str]]]  # It yields the name of a pair, and a text that belongs there.

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None  # Without one, a byte is a token.
    vocabulary: int
    separates: bool  # Whether a document ends with the tokenizer's end token or, failing that, a line feed.

    def bytes_for(self, paths: Iterable[Path]) -> int:
        size = sum(map(text_bytes, paths))
        return size * token_type_for(self.vocabulary).itemsize // _BYTES_PER_TOKEN if self.tokenizer else size

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        tokenizer, end = self.tokenizer, self.tokenizer.end if self.tokenizer else None
        if self.separates and end is None:
            texts = [f"{text}\n" for text in texts]
        if not tokenizer:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if tokenizer.size > self.vocabulary:
            raise InputError(
                f"{tokenizer.path} has {tokenizer.size:,} tokens, but the model has {self.vocabulary:,}. "
                f"Set VOCAB_SIZE={tokenizer.size}, or choose another tokenizer with TOKENIZER_PATH."
            )
        tail, kind = [end] if self.separates and end is not None else [], token_type_for(tokenizer.size)
        encodings = tokenizer.loaded.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids + tail, kind) for encoding in encodings]


def write_piece(documents: Documents, encoder: Encoder, pieces: int, folder: Path) -> None:
    if multiprocessing.parent_process():  # Each worker's tokenizer would otherwise start a thread for every core.
        os.environ.setdefault("RAYON_NUM_THREADS", str(-(-Placement().cores // pieces)))
    folder.mkdir()
    writers: dict[str, AddDocuments] = {}
    with ExitStack() as stack:
        for names, texts in batches(documents()):
            encoded = ((name, tokens) for name, tokens in zip(names, encoder.encode(texts), strict=True) if len(tokens))
            for name, named in groupby(encoded, lambda each: each[0]):
                block = [tokens for _, tokens in named]
                if name not in writers:
                    writers[name] = stack.enter_context(token_writer(folder / name))
                writers[name](block)


def blocks_in(pieces: Path, name: str) -> Iterator[list[np.ndarray]]:
    """Yield the documents of one name from all pieces, in order."""
    for index in filter(Path.is_file, (piece / f"{name}.idx" for piece in visible(pieces))):
        yield from read_token_blocks(index)
