"""When each pipeline rank runs which micro-batch: 1F1B, and its interleaved form."""

from functools import cache
from typing import NamedTuple


class Action(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool

    def feeds(self, stages: int) -> "Action | None":
        """The action on another rank that takes this one's result."""
        stage = self.stage + (-1 if self.backward else 1)
        return self._replace(stage=stage) if 0 <= stage < stages else None


@cache
def timetable(ranks: int, chunks: int, micro_batches: int, training: bool) -> list[list[Action | None]]:
    """For each tick, what every rank does. All exchange results in this one order, so none waits in a circle."""
    stages, ticks = ranks * chunks, []
    queues = [_order(rank, ranks, chunks, micro_batches, training)[::-1] for rank in range(ranks)]
    ready = {Action(0, index, False) for index in range(micro_batches)}
    ready |= {Action(stages - 1, index, True) for index in range(micro_batches)}
    while any(queues):
        tick = [queue.pop() if queue and queue[-1] in ready else None for queue in queues]
        assert any(tick), "the pipeline's schedule waits for itself"
        ready.update(filter(None, (action.feeds(stages) for action in tick if action)))
        ticks.append(tick)
    return ticks


def _order(rank: int, ranks: int, chunks: int, micro_batches: int, training: bool) -> list[Action]:
    """Micro-batches pass each of a rank's chunks in groups as large as the pipeline is deep."""
    groups = [range(first, min(first + ranks, micro_batches)) for first in range(0, micro_batches, ranks)]
    own = range(rank, ranks * chunks, ranks)
    forwards = [Action(stage, index, False) for group in groups for stage in own for index in group]
    if not training:
        return forwards
    backwards = [Action(stage, index, True) for group in groups for stage in reversed(own) for index in group]
    later_ranks = ranks - 1 - rank
    ahead = min(later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * ranks, len(forwards))
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return forwards[:ahead] + steady + backwards[len(backwards) - ahead :]
