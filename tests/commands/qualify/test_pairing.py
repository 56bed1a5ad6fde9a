import random
from itertools import combinations

import pytest

from mlperf_train.commands.qualify.pairing import Search, survey_rounds
from tests.support.simulated_network import Network


def names(count):
    return [f"n{index}" for index in range(count)]


def search(count, shares, kind_of=lambda _: None, **options):
    return Search(Network(shares, **options), False, kind_of).run(names(count))


@pytest.mark.parametrize("count", [*range(2, 20), 100, 513])
def test_the_survey_connects_all_nodes_in_logarithmically_many_rounds(count):
    rounds, reached = list(survey_rounds(names(count))), {"n0"}
    for pairs in rounds * len(rounds):
        reached.update(*(pair.nodes for pair in pairs if reached.intersection(pair.nodes)))
    assert len(reached) == count and len(rounds) <= max(3, (count - 1).bit_length())


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(("count", "bad"), [(3, 1), (4, 1), (5, 1), (6, 1), (7, 1), (7, 2), (8, 2), (16, 3)])
def test_any_few_bad_nodes_are_found_and_no_other(count, bad, share):
    choices = list(combinations(names(count), bad))
    for chosen in random.Random(0).sample(choices, min(len(choices), 40)):
        found = search(count, dict.fromkeys(chosen, share), disturbed=0)
        assert (set(found.bad_nodes), found.bad_links) == (set(chosen), {})


def test_three_among_1024_take_few_rounds():
    found = search(1024, {"n5": 0.5, "n4": 0, "n1000": 0.7})
    assert (
        set(found.bad_nodes) == {"n5", "n4", "n1000"} and not found.bad_links and found.cleared and found.rounds <= 20
    )


def test_a_bad_link_blames_neither_of_its_nodes():
    found = search(16, {frozenset({"n2", "n6"}): 0.4}, disturbed=0)
    assert [pair.nodes for pair in found.bad_links] == [("n2", "n6")] and not found.bad_nodes


def test_pairs_between_nvlink_domains_are_not_held_against_those_inside_one():
    def inside(pair):
        return len({int(node[1:]) // 8 for node in pair.nodes}) == 1

    found = search(16, {"n3": 0.5}, inside, disturbed=0, rate=lambda pair: 800 if inside(pair) else 200)
    assert set(found.bad_nodes) == {"n3"} and not found.bad_links


def test_a_suspect_is_cleared_if_the_healthy_pair_beside_it_slows_down_too():
    network, rounds = Network({"n3": 0.5}, disturbed=0), []

    def measure(pairs):
        rounds.append(pairs)
        if len(rounds) > 3:
            network.shares = dict.fromkeys(names(8), 0.5)
        return network(pairs)

    found = Search(measure, False).run(names(8))
    assert not found.bad_nodes and not found.bad_links and len(found.cleared) == 3


def test_a_network_that_is_down_costs_few_deadlines_and_blames_no_node():
    found = search(1024, dict.fromkeys(names(1024), 0))
    assert not found.bad_nodes and len(found.bad_links) == 1 and found.unchecked and found.rounds == 4


def test_an_oversubscribed_tree_of_switches_blames_nothing_but_a_bad_node():
    network = Network({"n9": 0.2}, disturbed=0)

    def measure(pairs):
        crossing = {pair for pair in pairs if len({int(node[1:]) // 8 for node in pair.nodes}) > 1}
        network.rate = lambda pair: 200 if pair in crossing and len(crossing) > 8 else 400
        return network(pairs)

    found = Search(measure, False).run(names(512))
    assert set(found.bad_nodes) == {"n9"} and not found.bad_links and found.unchecked
