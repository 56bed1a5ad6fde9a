"""Expand Slurm's lists of nodes. A container has no scontrol to do it."""

import re
from itertools import product


def expand_node_list(compressed: str) -> list[str]:
    """`gpu[07-08,12],big1` gives gpu07, gpu08, gpu12 and big1."""
    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", compressed):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    ends = [part.split("-") for part in ranges.split(",")]
    return [str(number).zfill(len(pair[0])) for pair in ends for number in range(int(pair[0]), int(pair[-1]) + 1)]
