"""Tokenize a user's prompts and answers, or plain documents, and pack whole examples into rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlperf_train.benchmarks.llama_lora.examples import Example, Spool, spooled, write_rows
from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.benchmarks.llm.raw_text import Source, key_of, lowest_keys
from mlperf_train.benchmarks.llm.tokenizer import Tokenizer, batches
from mlperf_train.data.formats.documents import TEXT_FIELDS, Record
from mlperf_train.data.split_names import SplitName, evaluated_split
from mlperf_train.errors import InputError, note

# A prompt joins the first field that a record has of each group.
_PROMPT_GROUPS = (
    ("system", "system_prompt"),
    ("prompt", "instruction", "question", "query", "problem"),
    ("input", "inputs", "context", "article", "document", "dialogue", "report"),
)
_ANSWER_FIELDS = (
    "completion",
    "answer",
    "response",
    "output",
    "target",
    "targets",
    "summary",
    "highlights",
    "solution",
)
FIELDS = {*_ANSWER_FIELDS, *TEXT_FIELDS}

_LENGTH_STEP = 256  # Every FP8 recipe and usual layout accepts such rows.
_HELD_OUT_KEYS = 2**64 // 10  # About a tenth of all examples have a lower key.
_LONGEST_PARAGRAPH = 1 << 16


@dataclass(frozen=True)
class RowSizes:
    """A row is as long as the longest example needs, within these bounds."""

    least: int
    most: int
    most_for_documents: int  # A document without a prompt can be cut, so it need not fit.
    held_out_rows: int


def write_own_text(sources: Sequence[Source], tokenizer: Tokenizer, sizes: RowSizes, folder: Path) -> None:
    padding = int(tokenizer.end == 0)  # The last token of an answer has a label, so padding must not look like it.
    with spooled(_examples(sources, tokenizer), folder) as spool:
        length = _row_length(spool, sizes)
        marked = evaluated_split(example.split for example in spool)
        held_out = _held_out(spool, marked, length, sizes.held_out_rows)
        evaluated = (each for each in _cut(spool, length) if each.split == (marked or SplitName.TRAIN))
        evaluated = (each for each in evaluated if key_of(each.tokens) in held_out)
        trained = (each for each in _cut(spool, length) if each.split == SplitName.TRAIN)
        trained = (each for each in trained if key_of(each.tokens) not in held_out)
        for split, examples in (("train", trained), ("validation", evaluated)):
            if not write_rows(_rows(examples, length, padding), length, folder, split):
                raise InputError(
                    f"no example is left for the {split} rows. Add distinct examples of at most {length} tokens."
                )


def _examples(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[Example]:
    """The whole text is tokenized at once, and a token has a label if any of it is in the answer."""
    for tags, texts in batches(_texts(sources)):
        for (split, border), encoding in zip(tags, tokenizer.loaded.encode_batch(texts), strict=True):
            tokens = encoding.ids + [tokenizer.end] * (encoding.ids[-1:] != [tokenizer.end])
            in_answer = (place for place, (_, stop) in enumerate(encoding.offsets) if stop > border)
            prompt = max(1, next(in_answer, len(tokens) - 1)) if border else 0
            yield Example(split, np.array(tokens, np.int32), prompt)


def _texts(sources: Sequence[Source]) -> Iterator[tuple[tuple[SplitName, int], str]]:
    empty = 0
    for source in sources:
        names = None
        for split, record in source.records(_LONGEST_PARAGRAPH):
            prompt_names, answer_name = names = names or _names(record)
            present = (record.name_of(group) for group in prompt_names)
            prompt = "\n\n".join(text for name in present if name and (text := record.text(name)).strip())
            is_number = type(record.fields.get(answer_name)) in (int, float)
            answer = str(record.fields[answer_name]) if is_number else record.text(answer_name)
            if prompt_names and not any(map(record.name_of, prompt_names)):
                raise InputError(f"{record.origin} has no prompt, unlike the file's first record")
            if not answer.strip():
                empty += 1
                continue
            if prompt and not prompt[-1].isspace() and not answer[0].isspace():
                prompt += "\n"
            yield (split, len(prompt)), prompt + answer
    if empty:
        note(f"{empty:,} example(s) have an empty answer, and are left out")


def _names(record: Record) -> tuple[Sequence[Sequence[str]], str]:
    """Return the groups of fields that make the prompt, and the field that is learned."""
    answer, document = record.name_of(_ANSWER_FIELDS), record.name_of(TEXT_FIELDS)
    if answer and any(map(record.name_of, _PROMPT_GROUPS[1:])):
        return _PROMPT_GROUPS, answer
    if answer and document:
        return [*_PROMPT_GROUPS, TEXT_FIELDS], answer
    if document and not record.name_of(_PROMPT_GROUPS[1]):
        return [], document
    raise InputError(
        f"{record.origin} needs the fields `prompt` and `completion`, or `text` alone, "
        f"but has {', '.join(record.fields) or 'none'}"
    )


def _row_length(examples: Spool, sizes: RowSizes) -> int:
    longest, too_long = 0, 0
    for _, tokens, prompt in examples:
        if prompt and len(tokens) > sizes.most:
            too_long += 1
        else:
            longest = max(longest, len(tokens) if prompt else min(len(tokens), sizes.most_for_documents))
    if too_long:
        note(f"{too_long:,} example(s) have over {sizes.most} tokens, and are left out; SEQ_LENGTH sets that limit")
    return max(sizes.least, min(sizes.most, -(-max(longest, 1) // _LENGTH_STEP) * _LENGTH_STEP))


def _cut(examples: Spool, length: int) -> Iterator[Example]:
    """Yield the examples that fit in a row, and the parts of longer documents, which overlap by one token."""
    for split, tokens, prompt in examples:
        if len(tokens) <= length or not prompt:
            parts = (tokens[first : first + length] for first in range(0, len(tokens) - 1, length - 1))
            yield from (Example(split, part, max(1, prompt)) for part in parts)


def _held_out(examples: Spool, marked: SplitName | None, length: int, rows: int) -> set[int]:
    """Return the keys of the evaluated examples. No copy of them is trained on."""

    def sized_keys(split: SplitName) -> Iterator[tuple[int, int]]:
        return ((key_of(each.tokens), len(each.tokens)) for each in _cut(examples, length) if each.split == split)

    if marked:
        keys = {key for key, _ in sized_keys(marked)}
        if copies := sum(key in keys for key, _ in sized_keys(SplitName.TRAIN)):
            note(f"{copies:,} training example(s) repeat evaluated ones, and are left out")
        return keys
    lowest = sorted(lowest_keys(sized_keys(SplitName.TRAIN), rows * length)[0])
    keys = {*lowest[:1], *(key for key in lowest if key < _HELD_OUT_KEYS)}
    note(f"no text is marked for evaluation, so {len(keys):,} example(s) are held out")
    return keys


def _rows(examples: Iterable[Example], length: int, padding: int) -> Iterator[np.ndarray]:
    blank = np.array([[padding], [IGNORED_LABEL]], np.int32).repeat(length, 1)
    row, filled = blank.copy(), 0
    for example in examples:
        if filled + len(example.tokens) > length:
            yield row
            row, filled = blank.copy(), 0
        row[:, filled : filled + len(example.tokens)] = example.columns()
        filled += len(example.tokens)
    if filled:
        yield row
