"""Read the quality that a benchmark must reach from its installed rule file."""

import re
from functools import cache

from mlperf_train.rules.rule_files import target_test
from mlperf_train.rules.rulesets import Ruleset

_VALUE = r"v\['value'\](?:\['(\w+)'\])?"


@cache
def targets(ruleset: Ruleset, benchmark: str) -> dict[str, float]:
    """Return the targets by metric name (empty for a single metric). Targets that depend on the run are omitted."""
    test = target_test(ruleset, benchmark)
    bounds = re.findall(rf"{_VALUE} *[<>]= *(\d+\.?\d*)", test)
    bounds += [(name, bound) for bound, name in re.findall(rf"(\d+\.?\d*) *<= *{_VALUE}", test)]
    real = [
        (name, float(bound)) for name, bound in bounds if float(bound) not in (0, 1)
    ]  # 0 and 1 only bound the range.
    return {name: bound for name, bound in real if [other for other, _ in real].count(name) == 1}
