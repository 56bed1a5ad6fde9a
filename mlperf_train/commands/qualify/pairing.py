"""Find bad nodes and links by measuring disjoint pairs, in a number of rounds that grows with log2 of the nodes.

Round k pairs the nodes whose numbers differ in bit k, so that every level of a tree of switches is crossed. A node
that is slow in most of its pairs is then paired with healthy nodes, while healthy pairs run beside them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, islice

from mlperf_train.commands.qualify.cluster import Failure, Outcome, Subject
from mlperf_train.commands.qualify.readings import CONTROLS, REPEATS, Limits, lower_of, peer_limits, readings_of
from mlperf_train.commands.qualify.suspects import FAILED, Faults, answered, failure_faults, persisting, shortfalls

Measure = Callable[[Sequence[Subject]], Mapping[Subject, Outcome]]  # It leaves out the pairs with a lost node.
_FEW_NODES = 4  # Up to this many, every pair is measured.
_MOST_LINK_ROUNDS = 4


@dataclass
class Pairing:
    outcomes: dict[Subject, Outcome] = field(default_factory=dict)  # The latest of each pair.
    bad_nodes: dict[str, tuple[list[str], Faults]] = field(default_factory=dict)  # With the healthy nodes it met.
    bad_links: dict[Subject, Faults] = field(default_factory=dict)
    cleared: list[Subject] = field(default_factory=list)  # They were slow at first, and not in a repeat.
    unchecked: list[Subject] = field(default_factory=list)  # They fell short, and there was no time for a repeat.
    rounds: int = 0


def survey_rounds(nodes: Sequence[str]) -> Iterator[list[Subject]]:
    if len(nodes) <= _FEW_NODES:
        yield from disjoint_rounds(map(Subject, combinations(nodes, 2)))
        return
    for bit in (1 << level for level in range((len(nodes) - 1).bit_length())):
        pairs = [(index, index | bit) for index in range(len(nodes)) if not index & bit and index | bit < len(nodes)]
        idle = sorted(set(range(len(nodes))).difference(*pairs))
        pairs += zip(idle[: len(idle) // 2], idle[(len(idle) + 1) // 2 :], strict=True)
        yield [Subject((nodes[first], nodes[second])) for first, second in pairs]


def disjoint_rounds(pairs: Iterable[Subject]) -> list[list[Subject]]:
    rounds: list[tuple[list[Subject], set[str]]] = []
    for pair in pairs:
        if not (free := next((each for each in rounds if each[1].isdisjoint(pair.nodes)), None)):
            rounds.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(pair.nodes)
    return [pairs for pairs, _ in rounds]


class Search:
    def __init__(self, measure: Measure, on_cpu: bool, kind_of: Callable[[Subject], object] = lambda _: None) -> None:
        """Only pairs of one kind are compared: those inside an NVLink domain are much faster than the others."""
        self._measure, self._on_cpu, self._kind_of, self._found = measure, on_cpu, kind_of, Pairing()

    def run(self, nodes: Sequence[str]) -> Pairing:
        failures: Counter[str] = Counter()
        for pairs in survey_rounds(nodes):
            # A node that keeps hanging would cost a deadline in every round. It is a suspect already.
            outcomes = self._round([pair for pair in pairs if all(failures[node] < 2 for node in pair.nodes)])
            for pair, outcome in outcomes.items():
                for node in pair.nodes:
                    failures[node] = failures[node] + 1 if isinstance(outcome, Failure) else 0
            self._found.outcomes |= outcomes
        survey = dict(self._found.outcomes)
        for kind in dict.fromkeys(map(self._kind_of, survey)):
            self._explain({pair: outcome for pair, outcome in survey.items() if self._kind_of(pair) == kind}, kind)
        return self._found

    def _round(self, pairs: Sequence[Subject]) -> Mapping[Subject, Outcome]:
        self._found.rounds += bool(pairs)
        return self._measure(pairs) if pairs else {}

    def _explain(self, survey: Mapping[Subject, Outcome], kind: object) -> None:
        usual = peer_limits(map(readings_of, answered(survey).values()), self._on_cpu)
        slow = {pair: faults for pair, outcome in survey.items() if (faults := _faults(outcome, usual))}
        good = [pair for pair in survey if pair not in slow]
        self._find_nodes(slow, good, usual, kind)
        unexplained = {pair: slow[pair] for pair in slow if self._found.bad_nodes.keys().isdisjoint(pair.nodes)}
        self._find_links(unexplained, good, usual)

    def _find_nodes(self, slow: Mapping[Subject, Faults], good: Sequence[Subject], usual: Limits, kind: object) -> None:
        slow_pairs, good_pairs = (Counter(node for pair in pairs for node in pair.nodes) for pairs in (slow, good))
        suspects = [node for node in slow_pairs if slow_pairs[node] > good_pairs[node]]
        if len(suspects) > max(2 * _FEW_NODES, len(good_pairs) / 4):  # So many are more likely an oversubscribed tree.
            suspects = [node for node in suspects if not good_pairs[node]]
        healthy = sorted(good_pairs, key=lambda node: slow_pairs[node] / good_pairs[node])
        tried = dict(self._with_partners(suspects, healthy, kind))
        guilty = {node: faults for pair, faults in slow.items() for node in pair.nodes if node in tried}
        for repeat in range(REPEATS):
            again = self._repeat([tried[node][repeat] for node in guilty], good, usual)
            latest = {node: persisting(guilty[node], again.get(tried[node][repeat], {})) for node in guilty}
            guilty = {node: faults for node, faults in latest.items() if faults}
        for node, faults in guilty.items():
            self._found.bad_nodes[node] = list(dict.fromkeys(pair.nodes[0] for pair in tried[node])), faults

    def _find_links(self, slow: Mapping[Subject, Faults], good: Sequence[Subject], usual: Limits) -> None:
        """Repeat the pairs side by side, and then one at a time, so that they cannot slow each other down."""
        # If the whole network is down, one pair is enough to show it.
        pairs = list(chain(*disjoint_rounds(slow if good else list(slow)[:1])[:_MOST_LINK_ROUNDS]))
        again = self._repeat(pairs, good, usual)
        links = {pair: faults for pair in pairs if (faults := persisting(slow[pair], again.get(pair, {})))}
        cleared = {pair for pair in pairs if pair not in links}
        for pair in list(links)[:_MOST_LINK_ROUNDS]:
            faults = links[pair]
            for _ in range(1 if FAILED in faults else REPEATS):
                faults = faults and persisting(faults, self._repeat([pair], good, usual).get(pair, {}))
            if faults:
                self._found.bad_links[pair] = faults
            else:
                cleared.add(pair)
        self._found.cleared += [pair for pair in slow if pair in cleared]
        self._found.unchecked += [pair for pair in slow if pair not in cleared and pair not in self._found.bad_links]

    def _with_partners(
        self, suspects: Sequence[str], healthy: list[str], kind: object
    ) -> Iterator[tuple[str, list[Subject]]]:
        """Yield each suspect's pair for each repeat. A partner goes to the end of the queue once it is chosen."""
        suspected = set(suspects)
        queue = [node for node in healthy if node not in suspected] or list(healthy)
        for suspect in suspects:
            pairs = (Subject((node, suspect)) for node in queue if node != suspect)
            if chosen := list(islice((pair for pair in pairs if self._kind_of(pair) == kind), REPEATS)):
                for pair in chosen:
                    queue.append(queue.pop(queue.index(pair.nodes[0])))
                yield suspect, (chosen * REPEATS)[:REPEATS]

    def _repeat(self, pairs: Iterable[Subject], good: Sequence[Subject], usual: Limits) -> dict[Subject, Faults]:
        faults = {}
        for together in disjoint_rounds(pairs):
            busy = {node for pair in together for node in pair.nodes}
            control: list[Subject] = []
            for pair in good:
                if len(control) < CONTROLS and busy.isdisjoint(pair.nodes):
                    control.append(pair)
                    busy.update(pair.nodes)
            outcomes = self._round(together + control)
            beside = [readings_of(answer) for pair, answer in answered(outcomes).items() if pair in control]
            limits = lower_of(usual, peer_limits(beside, self._on_cpu))
            for pair in (pair for pair in together if pair in outcomes):
                faults[pair] = _faults(outcomes[pair], limits)
                self._found.outcomes.pop(Subject(pair.nodes[::-1]), None)
                self._found.outcomes[pair] = outcomes[pair]
        return faults


def _faults(outcome: Outcome, limits: Limits) -> Faults:
    return failure_faults(outcome) if isinstance(outcome, Failure) else shortfalls(readings_of(outcome), limits)
