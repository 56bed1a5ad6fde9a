"""The few shapes that micro-batches are padded to, so that nothing is compiled or captured in the timed region."""

import math
from dataclasses import dataclass
from functools import cache

MASKED_FRACTION = 0.15
ROW_COUNTS_AS = 2  # A packed row always counts as this many samples. NVIDIA's rows hold 1.999 on average.
MAX_PER_ROW = 3

# An official sample fills half of its positions on average, with a standard deviation of a third. The token counts are
# spaced in standard deviations of a batch's mean fill, mostly above the mean, since ranks wait for the fullest batch.
_DEVIATION = 175 / 512
_DEVIATIONS = (-0.9, 0, 0.6, 1.2, 2, 3.2)
_MIN_FILL = 0.25
_TENSOR_CORE_ROWS = 8


@dataclass(frozen=True)
class BatchShape:
    tokens: int
    masked: int
    samples: int
    sequences: int  # Attention sees one sequence per sample, plus those that hold the padding.


@dataclass(frozen=True)
class Grid:
    """The constraints that the model and its kernels put on a batch. The defaults suit every kernel."""

    positions: int
    whole_rows: bool = True  # No sequence may cross a multiple of `positions`.
    alignment: int = 128

    def tokens(self, count: float) -> int:
        return _round_up(count, math.lcm(self.alignment, self.positions if self.whole_rows else _TENSOR_CORE_ROWS))

    def masked(self, tokens: int, samples: int) -> int:
        """Return the number of slots for masked words. Each sample's count may have been rounded up."""
        return self.slots(MASKED_FRACTION * tokens + samples / 2)

    def slots(self, words: float) -> int:
        return _round_up(words, math.lcm(self.alignment, _TENSOR_CORE_ROWS))


@cache
def shapes_for_samples(grid: Grid, samples: int, longest: int) -> tuple[BatchShape, ...]:
    """Return the shapes, smallest first. The last holds any `samples` samples of up to `longest` tokens."""
    fullest = samples * longest
    worst = math.ceil(samples / (grid.positions // longest)) * grid.positions if grid.whole_rows else fullest
    fills = (_MIN_FILL, *(0.5 + step * _DEVIATION / math.sqrt(samples) for step in _DEVIATIONS))
    sizes = sorted({grid.tokens(count) for count in (worst, *(min(1, max(_MIN_FILL, s)) * fullest for s in fills))})
    shapes = []
    for below, tokens in zip([0, *sizes], sizes, strict=False):
        # Each row may end in padding. Without rows, the padding is smaller than the gap to the next smaller size.
        spare = math.ceil((tokens if grid.whole_rows else tokens - below) / grid.positions)
        shapes.append(BatchShape(tokens, grid.masked(tokens, samples), samples, samples + spare))
    return tuple(shapes)


def shape_for_rows(grid: Grid, rows: int, max_masked: int) -> BatchShape:
    """Return the single shape for pre-packed rows, each of which has at most `max_masked` masked words."""
    tokens, samples = _round_up(rows * grid.positions, math.lcm(grid.alignment, grid.positions)), rows * MAX_PER_ROW
    masked = max(grid.masked(tokens, samples), grid.slots(rows * max_masked))
    return BatchShape(tokens, masked, samples, samples + tokens // grid.positions)


def _round_up(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
