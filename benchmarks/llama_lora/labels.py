"""Which tokens of a row are predicted. All arrays are [rows, length]."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from mlperf_train.benchmarks.llm.model import IGNORED_LABEL
from mlperf_train.errors import InputError

ATTENTION_MASK = "attention_mask"
MASKS = (ATTENTION_MASK, "loss_mask", "completion_mask", "assistant_masks")  # transformers', NeMo's, and TRL's two.

_SHORTEST_PADDING = 4  # Equal tokens at one end of a row.
_MOST_PADDING = 0.02  # Of the labels. Text that happens to repeat a token stays far below this.


def has_labels(labels: np.ndarray) -> np.ndarray:
    """No position predicts a row's first label."""
    return (labels[..., 1:] != IGNORED_LABEL).any(-1)


def masked(columns: dict[str, np.ndarray], origin: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and labels, with the masks applied. Padding moves to a row's end, where no token attends to it."""
    tokens, labels = columns["input_ids"], columns["labels"]
    for name in columns.keys() & MASKS:
        labels = np.where(columns[name] != 0, labels, IGNORED_LABEL)
    if ATTENTION_MASK in columns and (padding := columns[ATTENTION_MASK] == 0).any():
        stretches = (np.diff(padding.astype(np.int8), prepend=1) < 0).sum(1)
        if (holed := np.flatnonzero(stretches > 1)).size:
            raise InputError(f"{origin(holed[0])} has an attention_mask that hides tokens inside its text")
        order = padding.argsort(axis=1, kind="stable")
        tokens, labels = (np.take_along_axis(each, order, 1) for each in (np.where(padding, 0, tokens), labels))
    _refuse_labelled_padding(tokens, labels, origin)
    return tokens, labels


def _refuse_labelled_padding(tokens: np.ndarray, labels: np.ndarray, origin: Callable[[int], str]) -> None:
    """A model soon predicts it, which would lower the loss and teach nothing."""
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
        if count >= 2 * _SHORTEST_PADDING and count > _MOST_PADDING * (labels != IGNORED_LABEL).sum():
            raise InputError(
                f"{origin(examples[token])} is padded with token {token}, and has labels on that padding. "
                f"Set those labels to {IGNORED_LABEL}, or add an attention_mask column."
            )
