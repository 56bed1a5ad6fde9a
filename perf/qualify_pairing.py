"""Simulate the search of `mlperf-train qualify` for up to three bad nodes, which are slow or hang.

    PYTHONPATH=. python perf/qualify_pairing.py [--nodes 1024] [--trials 25] [--round-seconds 15]

The search is the real one. The network is made up: 2% noise, and one measurement in a hundred is halved. The time on
a cluster follows from --round-seconds, which is an assumption; a round with a hang counts its whole deadline.
"""

import argparse
import random
import sys
import time
from statistics import median

from mlperf_train.commands.qualify.devices import DEADLINE
from mlperf_train.commands.qualify.pairing import Search
from tests.support.simulated_network import Network


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"nodes": 1024, "trials": 25, "round-seconds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    nodes, misses = [f"n{index}" for index in range(options.nodes)], 0
    print("bad nodes  exactly found  rounds (median, most)  minutes (median, most)  CPU seconds")
    for count in range(4):
        exact, rounds, minutes, began = 0, [], [], time.process_time()
        for trial in range(options.trials):
            chance = random.Random(1000 * count + trial)
            shares = {node: chance.choice((0, 0.1, 0.5, 0.7)) for node in chance.sample(nodes, count)}
            network = Network(shares, seed=chance.random())
            found = Search(network, on_cpu=False).run(nodes)
            exact += found.bad_nodes.keys() == shares.keys() and not found.bad_links
            hung = network.rounds_with_a_hang
            rounds.append(found.rounds)
            minutes.append(((found.rounds - hung) * options.round_seconds + hung * DEADLINE) / 60)
        misses += options.trials - exact
        figures = f"{median(rounds):>14.0f}, {max(rounds):<6} {median(minutes):>15.1f}, {max(minutes):<6.1f}"
        seconds = (time.process_time() - began) / options.trials
        print(f"{count:>9} {exact:>8} of {options.trials:<3}{figures} {seconds:>11.2f}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
