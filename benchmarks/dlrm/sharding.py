"""Decide which rank holds which columns of each table.

Adagrad treats every element alone, so a table's columns can train on different ranks. Each of them gets all of the
table's indices, and returns its columns of the sums. Unlike a division by rows, that gives every exchange a fixed size,
whichever rows are popular, and no sum crosses the network twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from mlperf_train.benchmarks.dlrm.settings import STRIP

_LOOKUPS_FOR_A_SUM = 2  # Sending a sum and its gradient takes about as long as this many lookups.


@dataclass(frozen=True)
class Sharding:
    width: int  # The columns of a piece.
    holders: list[list[int]]  # For each table, the ranks that hold its pieces. They rise with the columns.
    ranks: int

    def tables_of(self, rank: int) -> list[int]:
        return [table for table, holders in enumerate(self.holders) if rank in holders]

    def totals(self, of_table: Sequence[int]) -> list[int]:
        """Add up a figure, such as the rows, over each rank's tables."""
        totals = [0] * self.ranks
        for figure, holders in zip(of_table, self.holders, strict=True):
            for rank in holders:
                totals[rank] += figure
        return totals


def shard(rows: Sequence[int], lookups: Sequence[int], width: int, ranks: int) -> Sharding:
    """Balance the lookups, while no rank's memory exceeds the mean by more than the largest piece.

    Each further piece repeats a table's indices. Half as many pieces as ranks suffice, since Criteo's busiest table has
    just under half of all lookups.
    """
    most = 1 if ranks == 1 else max(2, ranks // 2)
    pieces = max(count for count in range(1, most + 1) if width // STRIP % count == 0)
    room = sum(rows) * pieces / ranks + max(rows)
    held, work, holders = [0] * ranks, [0] * ranks, {}
    for table in sorted(range(len(rows)), key=lambda table: (-lookups[table], -rows[table])):
        by_merit = sorted(range(ranks), key=lambda rank: (held[rank] + rows[table] > room, work[rank], held[rank]))
        holders[table] = sorted(by_merit[:pieces])
        for rank in holders[table]:
            held[rank] += rows[table]
            work[rank] += lookups[table] + _LOOKUPS_FOR_A_SUM
    return Sharding(width // pieces, [holders[table] for table in range(len(rows))], ranks)
