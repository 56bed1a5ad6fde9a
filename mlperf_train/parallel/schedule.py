"""Pipeline schedules: 1F1B and interleaved 1F1B."""

from functools import cache
from typing import NamedTuple


class Action(NamedTuple):
    stage: int
    micro_batch: int
    backward: bool

    def consumer(self, stages: int) -> "Action | None":
        """Return the action that consumes this one's result, or None at either end of the pipeline."""
        stage = self.stage + (-1 if self.backward else 1)
        return self._replace(stage=stage) if 0 <= stage < stages else None


@cache
def pipeline_schedule(ranks: int, chunks: int, micro_batches: int, training: bool) -> list[list[Action | None]]:
    """Return each rank's action for each tick. All ranks communicate in this one order, which prevents deadlock."""
    stages, ticks = ranks * chunks, []
    queues = [_order(rank, ranks, chunks, micro_batches, training)[::-1] for rank in range(ranks)]
    ready = {Action(0, index, False) for index in range(micro_batches)}
    ready |= {Action(stages - 1, index, True) for index in range(micro_batches)}
    while any(queues):
        tick = [queue.pop() if queue and queue[-1] in ready else None for queue in queues]
        assert any(tick), "the pipeline schedule deadlocks"
        ready.update(filter(None, (action.consumer(stages) for action in tick if action)))
        ticks.append(tick)
    return ticks


def _order(rank: int, ranks: int, chunks: int, micro_batches: int, training: bool) -> list[Action]:
    """Return one rank's actions. Micro-batches go through its chunks in groups of the pipeline's depth."""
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
