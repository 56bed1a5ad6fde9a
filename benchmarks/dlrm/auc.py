"""The exact area under the ROC curve over all ranks, with a tie counted as half.

It is the share of the pairs of a positive and a negative sample in which the positive scores higher. Each rank sorts
its own scores of the commoner class, and looks up those of the rarer class, which pass by in pieces. So only 3% of
Criteo's rows leave their rank, and no shape on the device depends on the values.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlperf_train.interface.metric import Metric
from mlperf_train.parallel.compat import all_gather
from mlperf_train.parallel.world import World

_PIECES = 32
_BELOW_ALL, _ABOVE_ALL = -1.0, 2.0  # Scores are probabilities. These pad the two classes, and so add no pair.


class Auc(Metric):
    def __init__(self, name: str) -> None:
        self._name = name
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []

    def update(self, outputs: Sequence[Tensor], real: Tensor) -> None:
        scores, labels = outputs
        self._batches.append((scores, (labels > 0) & real, (labels == 0) & real))

    def compute(self, world: World) -> dict[str, float]:
        scores, positive, negative = (torch.cat(parts) for parts in zip(*self._batches, strict=True))
        own = torch.stack([positive, negative, scores.isnan()]).sum(1).tolist()
        positives, negatives, not_numbers = zip(*world.gather(own), strict=True)
        if any(not_numbers) or not (pairs := sum(positives) * sum(negatives)):
            return {self._name: math.nan}
        if sum(positives) <= sum(negatives):
            return {self._name: _twice_the_wins(scores, positive, negative, max(positives), world) / (2 * pairs)}
        return {self._name: 1 - _twice_the_wins(scores, negative, positive, max(negatives), world) / (2 * pairs)}


def _twice_the_wins(scores: Tensor, rare: Tensor, common: Tensor, most_on_a_rank: int, world: World) -> int:
    """Count 2 for each pair in which the sample of the rare class scores higher, and 1 for each tie."""
    staying = scores.masked_fill(~common, _ABOVE_ALL).sort().values
    leaving = scores.masked_fill(~rare, _BELOW_ALL).sort(descending=True).values
    size, total = -(-len(scores) // _PIECES), 0
    pieces = torch.cat([leaving, leaving.new_full((-len(scores) % size,), _BELOW_ALL)]).split(size)
    for piece in pieces[: -(-most_on_a_rank // size)]:
        everyones = piece
        if world.size > 1:
            all_gather(everyones := piece.new_empty(world.size * size), piece)
        wins = torch.searchsorted(staying, everyones) + torch.searchsorted(staying, everyones, right=True)
        total += int(wins.cpu().numpy().sum(dtype=np.int64))  # Gaudi's integers may have only 32 bits.
    return sum(world.gather(total))
