"""The node types and relations of IGBH, and the counts that describe one graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

SEED_TYPE = "paper"


class Relation(NamedTuple):
    """Messages flow from the source to the destination."""

    source: str
    name: str
    destination: str

    def reversed(self) -> "Relation":
        return Relation(self.destination, f"rev_{self.name}", self.source)


CITES = Relation("paper", "cites", "paper")
# IGBH has a file for each of these. The last two are optional.
STORED = (
    CITES,
    Relation("paper", "written_by", "author"),
    Relation("author", "affiliated_to", "institute"),
    Relation("paper", "topic", "fos"),
    Relation("paper", "published", "journal"),
    Relation("paper", "venue", "conference"),
)
RELATIONS = (*STORED, *(relation.reversed() for relation in STORED[1:]))


@dataclass(frozen=True)
class GraphCounts:
    nodes: dict[str, int]  # By type.
    edges: dict[str, int]  # By the name of each stored relation, as in its file.
    features: int

    @property
    def relations(self) -> list[Relation]:
        return [relation for relation in RELATIONS if relation.name.removeprefix("rev_") in self.edges]

    def edge_count(self, relation: Relation) -> int:
        """`cites` holds both directions and two self loops for each paper. Loops in its file are counted too."""
        stored = self.edges[relation.name.removeprefix("rev_")]
        return 2 * (stored + self.nodes[SEED_TYPE]) if relation == CITES else stored

    def relation_bytes(self, relation: Relation) -> int:
        return 8 * (self.nodes[relation.destination] + 1) + 4 * self.edge_count(relation)


def types_by_level(relations: Sequence[Relation], hops: int) -> list[set[str]]:
    """Return the node types that can lie 0, 1, ... `hops` edges from a seed."""
    levels = [{SEED_TYPE}]
    for _ in range(hops):
        levels.append({relation.source for relation in relations if relation.destination in levels[-1]})
    return levels


# The counts of journals and conferences and of their edges are guesses. They serve only `plan` and `bench`.
FULL = GraphCounts(
    {"paper": 269_346_174, "author": 277_220_883, "institute": 26_918, "fos": 712_960}
    | {"journal": 50_000, "conference": 5000},
    {"cites": 3_996_442_004, "written_by": 717_000_000, "affiliated_to": 49_000_000, "topic": 1_050_000_000}
    | {"published": 135_000_000, "venue": 5_000_000},
    1024,
)
