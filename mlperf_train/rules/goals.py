"""Tell users' benchmarks from MLPerf's and ours, and read the goal that a user's log states for itself."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlperf_train.mllog.records import Log, is_number
from mlperf_train.rules.facts import FACTS, Facts, Tier, facts_of, tier_of
from mlperf_train.rules.findings import Finding, error, shown
from mlperf_train.rules.rulesets import BENCHMARK_ALIASES, required_runs, rulesets_of

_NAME = re.compile(r"[A-Za-z][\w-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Goal:
    metric: str
    higher_is_better: bool
    target: float

    def __str__(self) -> str:
        return f"{self.metric[:100]} {'at least' if self.higher_is_better else 'at most'} {self.target:.10g}"


def is_users(benchmark: str) -> bool:
    """Only a name that neither MLPerf nor this package has is scored by its logs' `scoring` records."""
    return not (rulesets_of(benchmark) or facts_of(benchmark))


def name_problem(name: object) -> str | None:
    """Say why a user cannot choose this name. Their runs must never be taken for those of MLPerf, or for ours."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        return f"the name {name!r:.80} must be a letter and up to 63 more letters, digits, underscores or hyphens"
    if (lower := name.lower()) in FACTS or lower in BENCHMARK_ALIASES or rulesets_of(lower):
        return f"the name {name} belongs to a benchmark of MLPerf or of mlperf-train; choose another"
    return None if tier_of(name) == "official" else f"the name {name} ends in _mini or _custom; choose another"


def tier_of_runs(benchmark: str) -> Tier:
    """Return the tier for any name. `tier_of` reads only the suffix, so it holds only for our own names."""
    return "custom" if is_users(benchmark) else tier_of(benchmark)


def stated_facts(log: Log, benchmark: str) -> Facts | None:
    """Return what a user's log says about its scoring, or None if it has no usable `scoring` record."""
    scoring, target = log.value("scoring"), log.value("quality_target")
    if any(_unmet(scoring)):
        return None
    runs = scoring.get("runs") and int(scoring["runs"])
    return Facts(benchmark, scoring["metric"], scoring["higher_is_better"], target if is_number(target) else None, runs)


def stated_goals(logs: Sequence[Log], benchmark: str) -> list[Goal]:
    """Return the one goal that a user's logs state, or nothing if they have none or several."""
    stated = filter(None, (stated_facts(log, benchmark) for log in logs))
    goals = {Goal(each.metric, each.higher_is_better, each.target) for each in stated if each.target is not None}
    return list(goals) if len(goals) == 1 else []


def runs_needed(logs: Sequence[Log], benchmark: str) -> int:
    """For a user's benchmark this is the most that any log asks for."""
    stated = [facts.runs or 1 for log in logs if is_users(benchmark) and (facts := stated_facts(log, benchmark))]
    return max(stated) if stated else required_runs(benchmark)


def check_scoring(log: Log) -> Iterator[Finding]:
    """Check that a user's log states its goal, and only one."""
    if not log.first("scoring"):
        yield error("scoring", log.path, None, "there is no scoring record; expected one, as the other runs have")
    for record in log.all("scoring")[:1]:
        for wanted in _unmet(record.value):
            yield error("scoring", log.path, record.line, f"scoring is {shown(record.value)}; expected {wanted}")
    target = log.first("quality_target")
    if not (target and is_number(target.value)):
        found = f"quality_target is {shown(target.value)}" if target else "there is no quality_target record"
        yield error("scoring", log.path, target.line if target else None, f"{found}; expected a finite number")
    for key in ("scoring", "quality_target"):
        if other := next((record for record in log.all(key)[1:] if record.value != log.value(key)), None):
            yield error("scoring", log.path, other.line, f"this {key} differs from the first; expected one value")


def _unmet(scoring: object) -> Iterator[str]:
    if not isinstance(scoring, dict):
        yield "an object with metric, higher_is_better and runs"
        return
    if not (isinstance(metric := scoring.get("metric"), str) and metric.strip()):
        yield "a name for metric"
    if not isinstance(scoring.get("higher_is_better"), bool):
        yield "true or false for higher_is_better"
    if not ((runs := scoring.get("runs")) is None or (is_number(runs) and runs >= 1 and runs % 1 == 0)):
        yield "null or a whole number above 0 for runs"
