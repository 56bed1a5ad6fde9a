"""Pairs of nodes on a made-up network with noise, for the real search to work on."""

import random

from mlperf_train.commands.qualify.cluster import Failure
from mlperf_train.commands.qualify.readings import reading


class Network:
    """`shares` gives the part of its rate that a node, or a frozenset of two, reaches. With 0 it hangs."""

    def __init__(self, shares, seed=0, disturbed=0.01, rate=lambda pair: 400):
        self.shares, self.random, self.disturbed, self.rate = shares, random.Random(seed), disturbed, rate
        self.rounds_with_a_hang = 0

    def __call__(self, pairs):
        nodes = [node for pair in pairs for node in pair.nodes]
        assert len(nodes) == len(set(nodes)), "a node is in two pairs at once"
        outcomes = {pair: self._outcome(pair) for pair in pairs}
        self.rounds_with_a_hang += any(isinstance(outcome, Failure) for outcome in outcomes.values())
        return outcomes

    def _outcome(self, pair):
        if not (share := min(self.shares.get(part, 1) for part in (*pair.nodes, frozenset(pair.nodes)))):
            return Failure("it did not finish", timed_out=True)
        # Other traffic now and then halves a whole measurement.
        level = self.rate(pair) * share * self.random.gauss(1, 0.02) / (1 + (self.random.random() < self.disturbed))
        samples = [level * self.random.gauss(1, 0.02) for _ in range(7)]
        return {"readings": {"all-reduce": reading("network", "GB/s", samples)}}
