"""Tokenize and pack SCROLLS GovReport as the reference's preparation does."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama_lora.examples import Example, spooled, write_rows
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.benchmarks.llm.raw_text import Source
from mlperf_train.benchmarks.llm.tokenizer import Tokenizer, batches
from mlperf_train.data.split_names import SplitName
from mlperf_train.errors import InputError, note

PROMPT = "### Summarize the following text:\n {text}\n ### Summary:\n"

_SHARES = {SplitName.TRAIN: 8, SplitName.VALIDATION: 2}  # The reference packs each split in this many processes.
_DOCUMENTS_AT_ONCE = 1000  # Each process packs this many at a time, and drops the tokens that fill no row.


def is_gov_report(sources: Sequence[Source]) -> bool:
    """All SCROLLS tasks have the same fields, so the path must name this one."""
    first = next(sources[0].records(1), None)
    named = re.search("gov.?report", str(sources[0].path), re.IGNORECASE)
    return bool(named and first and first[1].fields.keys() >= {"pid", "input", "output"})


def write_gov_report(sources: Sequence[Source], tokenizer: Tokenizer, length: int, folder: Path) -> None:
    note("this is SCROLLS GovReport, so the reference's recipe applies")
    short = (example for example in _examples(sources, tokenizer) if len(example.tokens) <= length)
    with spooled(short, folder) as examples:
        counts = Counter(example.split for example in examples)
        for split, shares in _SHARES.items():
            own = (example for example in examples if example.split == split)
            if not write_rows(_rows(own, counts[split], shares, length), length, folder, name := split.name.lower()):
                raise InputError(f"GovReport has too few {name} documents of at most {length} tokens to fill a row")


def _examples(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[Example]:
    assert tokenizer.end is not None
    end = tokenizer.loaded.id_to_token(tokenizer.end)
    records = (each for source in sources for each in source.records(1) if each[0] in _SHARES)
    prompts = ((split, PROMPT.format(text=record.text("input")), record.text("output")) for split, record in records)
    for tags, texts in batches(((split, prompt), f"{prompt} {answer}{end}") for split, prompt, answer in prompts):
        for (split, prompt), encoding in zip(tags, tokenizer.loaded.encode_batch_fast(texts), strict=True):
            hidden = 0 if split == SplitName.TRAIN else len(tokenizer.loaded.encode(prompt))
            yield Example(split, np.array(encoding.ids, np.int32), hidden)


def _rows(examples: Iterator[Example], count: int, shares: int, length: int) -> Iterator[np.ndarray]:
    for share in range(shares):
        size = count // shares + (share < count % shares)
        for first in range(0, size, _DOCUMENTS_AT_ONCE):
            rest = np.empty((2, 0), np.int32)
            for example in islice(examples, min(_DOCUMENTS_AT_ONCE, size - first)):
                rest = np.concatenate([rest, example.columns()], 1)
                if example.split != SplitName.TRAIN:
                    rest[1, -1] = IGNORED_LABEL
                if rest.shape[1] >= length:
                    yield rest[:, :length]
                    rest = rest[:, length:]
