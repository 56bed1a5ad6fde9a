"""Draw masked pairs of segments from a text, sample for sample as the reference's create_pretraining_data.py does.

All draws come from one generator, so their number and order must not change. The loops only draw, and NumPy then
moves the tokens.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random

import numpy as np

from mlperf_train.benchmarks.bert.shapes import MASKED_FRACTION
from mlperf_train.benchmarks.bert.wordpiece import ID_TYPE, MASK, SEPARATOR, START, Tokenizer

LONGEST_SAMPLE = 512
EVALUATION_SAMPLES = 10_000

_SEED = 12345
_COPIES = 10
_SHORT_FRACTION = 0.1
_MOST_MASKED = 76
_MARKS = 3  # A sample is [CLS] A [SEP] B [SEP].
_DOCUMENT_TRIES = 10
_UNCHANGED = 1 << 29  # No token has this id.
_SAMPLES_AT_ONCE = 1024

_Document = list[int]  # The index of each sentence's first token in the whole text, and then the end of the last.
_Pair = tuple[int, int, int, int, bool]  # The start and stop of A and of B, and whether B is from a random place.


@dataclass(frozen=True)
class Samples:
    """Each array holds the values of all samples, end to end."""

    tokens: np.ndarray
    masked: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray  # This and the following have one value for each sample.
    masked_counts: np.ndarray
    second_segments: np.ndarray  # The position of B.
    next_sentence: np.ndarray


def draw_samples(lines: Iterable[str], vocabulary: list[str], length: int, picked: int | None = None) -> Samples:
    """A line is a sentence, and a blank line ends a document. `picked` keeps at most that many, evenly spaced."""
    text, documents = _tokenized(lines, Tokenizer(vocabulary))
    rng = Random(_SEED)
    rng.shuffle(documents)
    masker, pairs = _Masker(rng, vocabulary, length), array("q")
    for _ in range(_COPIES):
        for number in range(len(documents)):
            for pair in _pairs(documents, number, length - _MARKS, rng):
                masker.draw(pair[1] - pair[0], pair[3] - pair[2])
                pairs.extend(pair)
    order = list(range(len(masker.counts)))
    rng.shuffle(order)
    if picked and picked < len(order):
        order = [order[int(number * (len(order) / picked))] for number in range(picked)]
    return _assembled(text, np.asarray(pairs).reshape(-1, 5), masker, np.array(order, np.int64), vocabulary)


def _tokenized(lines: Iterable[str], tokenizer: Tokenizer) -> tuple[np.ndarray, list[_Document]]:
    text, documents = array(ID_TYPE), [[0]]
    for line in map(str.strip, lines):
        if not line:
            documents.append([len(text)])
        elif ids := tokenizer.encode(line):
            text.frombytes(ids)
            documents[-1].append(len(text))
    return np.asarray(text), [document for document in documents if len(document) > 1]


def _pairs(documents: list[_Document], number: int, room: int, rng: Random) -> Iterator[_Pair]:
    """Make one pass over a document. The caller draws each pair's masks before it asks for the next pair."""
    goal = rng.randint(2, room) if rng.random() < _SHORT_FRACTION else room
    document, first, bits = documents[number], 0, rng.getrandbits
    while first < len(document) - 1:
        end = _reaching(document, first, goal)
        cut = first + 1 + (_below(bits, end - first - 1) if end - first > 1 else 0)
        a_start, a_stop = document[first], document[cut]
        if unrelated := cut == end or rng.random() < 0.5:
            for _ in range(_DOCUMENT_TRIES):
                if (other_number := _below(bits, len(documents))) != number:
                    break
            other = documents[other_number]
            start = _below(bits, len(other) - 1)
            b_start, b_stop = other[start], other[_reaching(other, start, goal - (a_stop - a_start))]
        else:
            b_start, b_stop = a_stop, document[end]
        first = cut if unrelated else end
        for _ in range(a_stop - a_start + b_stop - b_start - room):
            at_the_front = rng.random() < 0.5
            if a_stop - a_start > b_stop - b_start:
                a_start, a_stop = (a_start + 1, a_stop) if at_the_front else (a_start, a_stop - 1)
            else:
                b_start, b_stop = (b_start + 1, b_stop) if at_the_front else (b_start, b_stop - 1)
        yield a_start, a_stop, b_start, b_stop, unrelated


def _reaching(document: _Document, first: int, tokens: int) -> int:
    """Return the end of the fewest sentences from `first`, at least one, that have `tokens` or finish the document."""
    return bisect_left(document, document[first] + tokens, first + 1, len(document) - 1)


def _below(bits: Callable[[int], int], limit: int) -> int:
    """Draw as `Random.randrange(limit)` does, in a third of its time."""
    while (number := bits(limit.bit_length())) >= limit:
        pass
    return number


class _Masker:
    """Draws which positions of each sample are masked, and which token stands at each."""

    def __init__(self, rng: Random, vocabulary: list[str], length: int) -> None:
        self.counts, self.positions, self.shown = array("I"), array("I"), array("I")
        self._rng, self._mask, self._vocabulary_size = rng, vocabulary.index(MASK), len(vocabulary)
        self._all_positions = list(range(length))
        self._steps = [(last, (last + 1).bit_length()) for last in range(length)]

    def draw(self, a_length: int, b_length: int) -> None:
        words, bits, random = a_length + b_length, self._rng.getrandbits, self._rng.random
        count = min(_MOST_MASKED, round((words + _MARKS) * MASKED_FRACTION))
        positions = self._all_positions[1 : words + 2]
        del positions[a_length]
        # These loops take half of the whole build's time. They are `Random.shuffle` without a call for each item,
        # and without filling the places that are not masked.
        for last, width in self._steps[words - 1 : count - 1 : -1]:
            other = bits(width)
            while other > last:
                other = bits(width)
            positions[other] = positions[last]
        for last, width in self._steps[count - 1 : 0 : -1]:
            other = bits(width)
            while other > last:
                other = bits(width)
            positions[last], positions[other] = positions[other], positions[last]
        shown = [self._mask] * count
        for slot in range(count):
            if random() >= 0.8:
                shown[slot] = _UNCHANGED if random() < 0.5 else _below(bits, self._vocabulary_size)
        self.counts.append(count)
        self.positions.fromlist(positions[:count])
        self.shown.fromlist(shown)


def _assembled(text: np.ndarray, pairs: np.ndarray, drawn: _Masker, order: np.ndarray, vocab: list[str]) -> Samples:
    """Return the samples with the numbers in `order`."""
    marks = np.array([vocab.index(START), vocab.index(SEPARATOR)], text.dtype)
    source = np.concatenate([text, marks]).astype(np.min_scalar_type(len(vocab) - 1))
    a_start, a_stop, b_start, b_stop, unrelated = pairs[order].T
    one, start_mark, separator = (np.full(len(order), value) for value in (1, len(text), len(text) + 1))
    firsts = np.stack([start_mark, a_start, separator, b_start, separator], 1)
    sizes = np.stack([one, a_stop - a_start, one, b_stop - b_start, one], 1)
    all_counts, all_positions, all_shown = map(np.asarray, (drawn.counts, drawn.positions, drawn.shown))
    lengths, counts = sizes.sum(1), all_counts[order].astype(np.int64)
    starts, slots, drawn_slots = offsets(lengths), offsets(counts), offsets(all_counts)[order]
    tokens, labels = np.empty(starts[-1], source.dtype), np.empty(slots[-1], source.dtype)
    masked = np.empty(slots[-1], np.uint16)
    for first in range(0, len(order), _SAMPLES_AT_ONCE):
        some = slice(first, end := min(first + _SAMPLES_AT_ONCE, len(order)))
        tokens[starts[first] : starts[end]] = source[_ranges(firsts[some].ravel(), sizes[some].ravel())]
        chosen, sample_starts = _ranges(drawn_slots[some], counts[some]), starts[some].repeat(counts[some])
        chosen = chosen[np.argsort(sample_starts + all_positions[chosen])]
        places, shown, filled = sample_starts + all_positions[chosen], all_shown[chosen], slice(*slots[[first, end]])
        masked[filled], labels[filled] = all_positions[chosen], tokens[places]
        tokens[places] = np.where(shown == _UNCHANGED, labels[filled], shown)
    return Samples(tokens, masked, labels, lengths, counts, sizes[:, :3].sum(1), unrelated)


def offsets(sizes: np.ndarray) -> np.ndarray:
    """Return where each item starts if they lie end to end, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _ranges(firsts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return `sizes[i]` consecutive numbers from each `firsts[i]`, end to end."""
    starts = offsets(sizes)
    return (firsts - starts[:-1]).repeat(sizes) + np.arange(starts[-1])
