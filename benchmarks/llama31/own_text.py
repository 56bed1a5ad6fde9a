"""Read a user's documents, and divide their tokens into a training and a validation file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama31.pieces import blocks_in
from mlperf_train.benchmarks.llm.raw_text import Source, key_of, lowest_keys
from mlperf_train.data.formats.documents import text_field
from mlperf_train.data.formats.megatron import COMPARED_TOKENS, token_writer
from mlperf_train.data.split_names import SplitName, evaluated_split
from mlperf_train.errors import InputError, note


def own_documents(sources: Sequence[Source], longest: int) -> Iterator[tuple[str, str]]:
    for source in sources:
        field = None
        for split, record in source.records(longest):
            field = field or text_field(record)
            if (text := record.text(field)).strip():
                yield split.name, text


def join_text(pieces: Path, samples: int, length: int, folder: Path) -> None:
    """Choose documents for the evaluated samples, from the training text if none is marked, and train on no copy."""
    marked = evaluated_split(split for split in SplitName if next(blocks_in(pieces, split.name), None))
    source, wanted = marked or SplitName.TRAIN, samples * length + 1
    sized = ((_key(tokens), len(tokens)) for block in blocks_in(pieces, source.name) for tokens in block)
    held_out, held_tokens = lowest_keys(sized, wanted)
    needs = f"VAL_SAMPLES={samples} rows of SEQ_LENGTH={length} need {wanted:,}. Lower either, or add text."
    if held_tokens < wanted:
        raise InputError(f"the {'evaluation ' * bool(marked)}text has {held_tokens:,} distinct tokens, but {needs}")
    folder.mkdir()
    with token_writer(folder / "validation") as add:
        unwritten = set(held_out)
        for tokens in (tokens for block in blocks_in(pieces, source.name) for tokens in block):
            if (key := _key(tokens)) in unwritten:
                unwritten.remove(key)
                add([tokens])
    trained, left_out = 0, 0
    with token_writer(folder / "train") as add:
        for block in blocks_in(pieces, SplitName.TRAIN.name):
            add(kept := [tokens for tokens in block if _key(tokens) not in held_out])
            trained, left_out = trained + sum(map(len, kept)), left_out + len(block) - len(kept)
    if marked and trained <= length:
        raise InputError(f"the training text has {trained:,} tokens that are not evaluated, fewer than one sample")
    if not marked and trained < held_tokens:
        raise InputError(f"holding out whole documents would leave {trained:,} tokens to train on, since {needs}")
    if not marked:
        note(f"no text is marked for evaluation, so {len(held_out):,} document(s) are held out")
    if copies := left_out - (0 if marked else len(held_out)):
        note(f"{copies:,} training document(s) repeat evaluated ones, and are left out")


def _key(tokens: np.ndarray) -> int:
    return key_of(tokens[: COMPARED_TOKENS.stop])
