"""Decide which tokens of a row are predicted. All arrays are [rows, length]."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.errors import InputError

ATTENTION_MASK = "attention_mask"
MASKS = (ATTENTION_MASK, "loss_mask", "completion_mask", "assistant_masks")  # From transformers, NeMo and TRL.

_SHORTEST_PADDING = 4  # This many equal tokens at either end of a row look like padding.
_MAX_PADDING_FRACTION = 0.02  # Text that happens to repeat a token stays far below this fraction of the labels.


def masked(columns: dict[str, np.ndarray], origin: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
    """Return tokens and labels with the masks applied. Padding moves to the end, where no token attends to it."""
    tokens, labels = columns["input_ids"], columns["labels"]
    for name in columns.keys() & MASKS:
        labels = np.where(columns[name] != 0, labels, IGNORED_LABEL)
    if ATTENTION_MASK in columns and (padding := columns[ATTENTION_MASK] == 0).any():
        stretches = (np.diff(padding.astype(np.int8), prepend=1) < 0).sum(1)
        if (with_gaps := np.flatnonzero(stretches > 1)).size:
            raise InputError(f"{origin(with_gaps[0])} has an attention_mask that hides tokens inside its text")
        order = padding.argsort(axis=1, kind="stable")
        tokens, labels = (np.take_along_axis(each, order, 1) for each in (np.where(padding, 0, tokens), labels))
    _reject_labelled_padding(tokens, labels, origin)
    return tokens, labels


def _reject_labelled_padding(tokens: np.ndarray, labels: np.ndarray, origin: Callable[[int], str]) -> None:
    """Reject labels on padding. A model soon predicts them, which lowers the loss without teaching it anything."""
    counts: Counter[int] = Counter()
    examples: dict[int, int] = {}
    for inwards in (np.s_[:, :], np.s_[:, ::-1]):
        ends = tokens[inwards][:, :_SHORTEST_PADDING]
        for row in np.flatnonzero((ends == ends[:, :1]).all(1)):
            token = int(ends[row, 0])
            run = (tokens[inwards][row] != token).argmax()
            if count := int((labels[inwards][row, :run] != IGNORED_LABEL).sum()):
                counts[token] += count
                examples.setdefault(token, int(row))
    for token, count in counts.most_common(1):
        if count >= 2 * _SHORTEST_PADDING and count > _MAX_PADDING_FRACTION * (labels != IGNORED_LABEL).sum():
            raise InputError(
                f"{origin(examples[token])} is padded with token {token}, and has labels on that padding. "
                f"Set those labels to {IGNORED_LABEL}, or add an attention_mask column."
            )
