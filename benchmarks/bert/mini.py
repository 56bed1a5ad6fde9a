"""The prose of Python's language reference, from `pydoc_data.topics`, as varlength HDF5 with stored masks."""

from collections.abc import Iterator
from pathlib import Path
from random import Random

import h5py
import numpy as np
from tokenizers.implementations import BertWordPieceTokenizer

from mlperf_train.benchmarks.bert.columns import write_varlength
from mlperf_train.benchmarks.bert.shapes import MASKED_FRACTION
from mlperf_train.data.python_prose import split_paragraphs
from mlperf_train.errors import reading

LONGEST = 128
_COPIES = {"train": 10, "eval": 3}  # Each copy gets new masks, as in the official set.
_SEED = 12345


def write_python_reference(vocabulary: Path, folder: Path) -> None:
    with reading(vocabulary):
        tokenizer = BertWordPieceTokenizer(str(vocabulary), lowercase=True)
    for split, paragraphs in split_paragraphs().items():
        encoded = [encoding.ids for encoding in tokenizer.encode_batch(paragraphs, add_special_tokens=False)]
        rng = Random(_SEED)
        rows = [_mask(*pair, tokenizer, rng) for _ in range(_COPIES[split]) for pair in _pairs(encoded, rng)]
        rng.shuffle(rows)
        (folder / split).mkdir()
        _write_hdf5(folder / split / ("part_00000.hdf5" if split == "train" else "part_eval.hdf5"), rows)


def _pairs(paragraphs: list[list[int]], rng: Random) -> Iterator[tuple[list[int], list[int], bool]]:
    """Yield each paragraph cut in two. Half the time, the second segment comes from another paragraph."""
    for paragraph in paragraphs:
        tokens = paragraph[: LONGEST - 3]
        cut = rng.randrange(1, len(tokens))
        unrelated = rng.random() < 0.5
        yield tokens[:cut], rng.choice(paragraphs)[cut - len(tokens) :] if unrelated else tokens[cut:], unrelated


def _mask(first: list[int], second: list[int], unrelated: bool, tokenizer: BertWordPieceTokenizer, rng: Random) -> dict:
    start, separator, mask = map(tokenizer.token_to_id, ("[CLS]", "[SEP]", "[MASK]"))
    original = [start, *first, separator, *second, separator]
    words = [position for position, token in enumerate(original) if token not in (start, separator)]
    positions = sorted(rng.sample(words, max(1, round(MASKED_FRACTION * len(original)))))
    tokens = list(original)
    for position in positions:
        choices = [mask, rng.randrange(tokenizer.get_vocab_size()), original[position]]
        tokens[position] = rng.choices(choices, weights=(8, 1, 1))[0]
    return {
        "input_ids": tokens,
        "segment_ids": [0] * (len(first) + 2) + [1] * (len(second) + 1),
        "masked_lm_positions": positions,
        "masked_lm_ids": [original[position] for position in positions],
        "next_sentence_labels": int(unrelated),
    }


def _write_hdf5(path: Path, rows: list[dict]) -> None:
    with h5py.File(path, "w") as file:
        labels = np.array([row["next_sentence_labels"] for row in rows], np.int8)
        file.create_dataset("next_sentence_labels", data=labels, track_times=False)
        for name in ("input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids"):
            write_varlength(file, name, [row[name] for row in rows])
