"""Random samples with the lengths of the official ones."""

from itertools import pairwise

import numpy as np
import torch

from mlperf_train.benchmarks.bert.model import BertShape
from mlperf_train.benchmarks.bert.shapes import MASKED_FRACTION
from mlperf_train.data.split import Sample


class Synthetic:
    def __init__(self, shape: BertShape, generator: torch.Generator) -> None:
        self._shape, self._rng = shape, np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))

    def sample(self, length: int) -> Sample:
        masked = self._rng.choice(length, round(MASKED_FRACTION * length), replace=False)
        tokens = self._rng.integers(self._shape.vocabulary, size=length)
        segments = self._rng.integers(self._shape.segments, size=length)
        return {"tokens": tokens, "segments": segments, "masked": masked, "labels": tokens[masked], "next_sentence": 0}

    def evenly(self, samples: int, tokens: int) -> list[Sample]:
        """Return samples of nearly equal length that hold `tokens` tokens in all."""
        cuts = [tokens * number // samples for number in range(samples + 1)]
        return [self.sample(end - start) for start, end in pairwise(cuts)]

    def rows(self, samples: int, width: int) -> list[list[Sample]]:
        """Return rows whose samples average half of `width`. As in NVIDIA's packing, nearly all hold one or three."""
        counts = [1, 3] * (samples // 4) + [2] * (samples % 4 // 2)
        rows = []
        for count in counts:
            cuts = sorted(self._rng.choice(np.arange(1, width), count - 1, replace=width < count).tolist())
            rows.append([self.sample(end - start) for start, end in pairwise([0, *cuts, width])])
        return rows + [[self.sample(max(1, width // 2))]] * (samples % 2)
