"""Which samples a run reads, on any number of ranks."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mlperf_train.data.order import Batching, Shuffle, evaluation_requests, training_requests

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(count=st.integers(1, 300), run=st.sampled_from([1, 4, 32]), seed=st.integers(0, 2**63))
def test_each_epoch_holds_every_sample_once(count, run, seed):
    for epoch in Shuffle(count, run, seed).at(np.arange(3 * count)).reshape(3, count):
        assert sorted(epoch) == list(range(count))


def test_each_epoch_and_seed_has_a_different_order():
    orders = [tuple(epoch) for seed in (1, 2) for epoch in Shuffle(500, 4, seed).at(np.arange(1000)).reshape(2, 500)]
    assert len(set(orders)) == 4
    assert all(abs(np.corrcoef(order, range(500))[0, 1]) < 0.3 for order in orders)


@quick
@given(replicas=st.sampled_from([2, 3, 4]), accumulation=st.sampled_from([1, 2]), count=st.integers(5, 90))
def test_global_batches_do_not_depend_on_the_layout_and_no_two_samples_share_a_seed(replicas, accumulation, count):
    def stream(replicas, micro):
        batching, shuffle = Batching(24 // replicas, micro, 1, replicas), Shuffle(count, 4, 9)
        ranks = [training_requests(shuffle, batching, replica, steps=8) for replica in range(replicas)]
        requests = [request for step in zip(*ranks, strict=True) for rank in step for request in rank]
        return [pair for request in requests for pair in zip(request.indices, request.seeds, strict=True)]

    alone = stream(1, 24)
    assert stream(replicas, 24 // replicas // accumulation) == alone
    assert len({seed for _, seed in alone}) == 8 * 24


@quick
@given(count=st.integers(1, 200), replicas=st.integers(1, 9), largest=st.integers(1, 40))
def test_evaluation_counts_every_sample_once_in_batches_of_one_shape(count, replicas, largest):
    ranks = [
        [r for [r] in evaluation_requests(count, Batching(1, 1, largest, replicas), rank)] for rank in range(replicas)
    ]
    assert sorted(index for rank in ranks for r in rank for index in r.indices[: r.real]) == list(range(count))
    [size] = {len(request.indices) for rank in ranks for request in rank}
    assert size <= largest and len({len(rank) for rank in ranks}) == 1


@quick
@given(count=st.integers(1, 200), replicas=st.integers(2, 9), largest=st.integers(1, 40))
def test_a_fixed_evaluation_has_the_same_batches_and_seeds_on_any_number_of_ranks(count, replicas, largest):
    def batches(ranks):
        batching = Batching(1, 1, largest, ranks, fixed_evaluation=True)
        requests = (r for rank in range(ranks) for [r] in evaluation_requests(count, batching, rank, seed=5))
        return sorted((r.indices.tolist(), r.real, r.seeds.start) for r in requests if r.real)

    assert batches(replicas) == batches(1)
