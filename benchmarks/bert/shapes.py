"""The few shapes that micro-batches are padded to, so that nothing is compiled or captured on the clock."""

import math
from dataclasses import dataclass
from functools import cache

MASKED_SHARE = 0.15
ROW_COUNTS_AS = 2  # Samples, whatever a packed row holds. NVIDIA's rows hold 1.999 on average.
MOST_IN_A_ROW = 3

# An official sample fills half of its positions, with a deviation of a third. A batch's mean varies far less, so the
# sizes lie at multiples of that mean's deviation: most of them above it, since ranks wait for the fullest batch.
_DEVIATION = 175 / 512
_DEVIATIONS = (-0.9, 0, 0.6, 1.2, 2, 3.2)
_SHORT_DATA = 0.25
_TENSOR_CORE_ROWS = 8


@dataclass(frozen=True)
class BatchShape:
    tokens: int
    masked: int
    samples: int
    sequences: int  # For attention: the samples, and those that hold the padding.


@dataclass(frozen=True)
class Grid:
    """What the model and its kernels ask of a batch. The defaults suit every kernel."""

    positions: int
    whole_rows: bool = True  # No sequence may cross a multiple of `positions`.
    alignment: int = 128

    def tokens(self, count: float) -> int:
        return _round_up(count, math.lcm(self.alignment, self.positions if self.whole_rows else _TENSOR_CORE_ROWS))

    def masked(self, tokens: int, samples: int) -> int:
        """Each sample's share may have been rounded up."""
        return self.slots(MASKED_SHARE * tokens + samples / 2)

    def slots(self, words: float) -> int:
        return _round_up(words, math.lcm(self.alignment, _TENSOR_CORE_ROWS))


@cache
def shapes_for_samples(grid: Grid, samples: int, longest: int) -> tuple[BatchShape, ...]:
    """Smallest first. The last holds any `samples` of up to `longest` tokens."""
    fullest = samples * longest
    worst = math.ceil(samples / (grid.positions // longest)) * grid.positions if grid.whole_rows else fullest
    shares = (_SHORT_DATA, *(0.5 + step * _DEVIATION / math.sqrt(samples) for step in _DEVIATIONS))
    sizes = sorted({grid.tokens(count) for count in (worst, *(min(1, max(_SHORT_DATA, s)) * fullest for s in shares))})
    shapes = []
    for below, tokens in zip([0, *sizes], sizes, strict=False):
        # Each row may end in padding. End to end, there is less of it than the step up from the size below.
        spare = math.ceil((tokens if grid.whole_rows else tokens - below) / grid.positions)
        shapes.append(BatchShape(tokens, grid.masked(tokens, samples), samples, samples + spare))
    return tuple(shapes)


def shape_for_rows(grid: Grid, rows: int, most_words: int) -> BatchShape:
    """The one shape of rows that were packed in advance. None of them has over `most_words` masked words."""
    tokens, samples = _round_up(rows * grid.positions, math.lcm(grid.alignment, grid.positions)), rows * MOST_IN_A_ROW
    masked = max(grid.masked(tokens, samples), grid.slots(rows * most_words))
    return BatchShape(tokens, masked, samples, samples + tokens // grid.positions)


def _round_up(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
