"""The order of ranks, the layers of pipeline stages, and the pipeline schedule."""

from itertools import product

import pytest
import torch

from mlperf_train.parallel.layout import Layout
from mlperf_train.parallel.schedule import pipeline_schedule


def test_both_rank_orders():
    for tp, cp, pp, dp in product(range(4), range(2), range(8), range(3)):
        ranks = {False: tp + 4 * (cp + 2 * (dp + 3 * pp)), True: tp + 4 * (cp + 2 * (pp + 8 * dp))}
        for dp_last, rank in ranks.items():
            layout = Layout(dp=3, tp=4, pp=8, cp=2, dp_last=dp_last)
            assert [layout.index(axis, rank) for axis in ("tp", "cp", "pp", "dp")] == [tp, cp, pp, dp]


def test_405b_counts_its_embedding_and_head_as_layers():
    assert list(map(len, Layout(pp=8, chunks=8).stages(126))) == [1, *[2] * 62, 1]


@pytest.mark.parametrize(
    ("ranks", "chunks", "micro_batches"), [(8, 1, 13), (8, 1, 2), (2, 2, 4), (8, 8, 144), (8, 8, 2)]
)
def test_the_schedule_does_everything_once_with_1f1bs_idle_time_and_memory(ranks, chunks, micro_batches):
    ticks = pipeline_schedule(ranks, chunks, micro_batches, True)
    actions = [action for tick in ticks for action in tick if action]
    assert len(actions) == len(set(actions)) == 2 * ranks * chunks * micro_batches
    held = torch.tensor([0 if not tick[0] else -1 if tick[0].backward else 1 for tick in ticks]).cumsum(0)
    assert held.max() <= (ranks if chunks == 1 else ranks * (chunks + 1) - 1)
    if micro_batches >= ranks:
        assert len(ticks) == 2 * (chunks * micro_batches + ranks - 1)
