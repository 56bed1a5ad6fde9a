"""Find what the nodes have in common, and where they differ."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from mlperf_train.score.qualification.result import Node


@dataclass(frozen=True)
class Item:
    name: str
    values: list[tuple[str, list[str]]]  # Each value with its nodes, the most common first.


def inventory_of(nodes: list[Node]) -> list[Item]:
    """A node that gave no inventory at all is left out, since it would differ in everything."""
    listings = {node.name: _flat(node.inventory) for node in nodes if node.inventory}
    items = []
    for name in dict.fromkeys(name for listing in listings.values() for name in listing):
        holders = defaultdict(list)
        for node, listing in listings.items():
            holders[listing.get(name, "not reported")].append(node)
        items.append(Item(name, sorted(holders.items(), key=lambda pair: -len(pair[1]))))
    return items


def _flat(value: object, name: str = "") -> dict[str, str]:
    """Flatten nested values. A list, such as that of the devices, gives one entry for each field of its members."""
    if isinstance(value, dict):
        parts = [_flat(part, f"{name} {key}".strip()) for key, part in value.items()]
        return {key: words for part in parts for key, words in part.items()}
    if isinstance(value, list | tuple):
        parts = [_flat(part, name) for part in value] or [{name: "none"}]
        names = dict.fromkeys(key for part in parts for key in part)
        return {key: _joined([part.get(key, "not reported") for part in parts]) for key in names}
    return {} if value is None else {name: str(value)}


def _joined(values: list[str]) -> str:
    runs = ((len(list(run)), value) for value, run in groupby(values))
    return ", ".join(value if count == 1 else f"{count} x {value}" for count, value in runs)
