"""Group result sets by their system, and show all their scores in one table."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlperf_train.rules.rulesets import Ruleset
from mlperf_train.rules.samples import current_name
from mlperf_train.score import text
from mlperf_train.score.entries import entry_of
from mlperf_train.score.results import ResultSet


@dataclass(frozen=True)
class Suite:
    system: str
    places: list[int]  # The positions of its sets among all sets.
    coverage: str  # How many of a round's benchmarks have an official score. It is empty if none is official.


def suites_of(sets: Sequence[ResultSet]) -> list[Suite]:
    """A system is a number of accelerators of one kind. In a results repository, it also has one submitter."""
    places: dict[str, list[int]] = {}
    for place, result in enumerate(sets):
        folders = result.path.parts
        submitter = [folders[-4]] if len(folders) > 3 and folders[-3] == "results" else []
        hardware = entry_of(result).hardware if result.accelerator else "unknown hardware"
        places.setdefault(", ".join([*submitter, hardware]), []).append(place)
    return [Suite(system, own, _coverage([sets[place] for place in own])) for system, own in places.items()]


def _coverage(sets: list[ResultSet]) -> str:
    """The sets may be of several rounds, since our runs log for their benchmark's last. Take the best covered one."""
    official = [result for result in sets if result.tier == "official" and result.rules]
    if not official:
        return ""
    scored = {current_name(result.benchmark, result.ruleset) for result in official if result.valid}
    rounds = sorted({result.rules for result in official if result.rules}, key=lambda ruleset: ruleset.round)
    ruleset = max(rounds, key=lambda ruleset: len(scored.intersection(_benchmarks(ruleset))))
    missing = [name for name in _benchmarks(ruleset) if name not in scored]
    count = len(_benchmarks(ruleset))
    words = f"official scores for {count - len(missing)} of the {count} benchmarks of {ruleset}"
    return f"{words}; missing: {', '.join(missing)}" if missing else words


def _benchmarks(ruleset: Ruleset) -> list[str]:
    return sorted({current_name(name, ruleset.version) for name in ruleset.benchmarks})


def as_table(sets: Sequence[ResultSet], checking: bool = False) -> str:
    blocks = []
    for suite in suites_of(sets):
        rows = [["benchmark", "runs", "minutes", "samples/s", "logs", ""]]
        rows += [_row(sets[place], checking) for place in suite.places]
        lines = [text.one_line(suite.system), *text.table(rows, numeric=range(1, 4))]
        blocks.append("\n".join(lines + [f"  {suite.coverage}"] * bool(suite.coverage)))
    return "\n\n".join([*blocks, text.summary(sets, checking)])


def _row(result: ResultSet, checking: bool) -> list[str]:
    verdict = "FAILED" if checking and not result.passed else ""
    remarks = verdict, "" if result.valid else text.outcome(result), text.caveat(result)
    return [
        result.benchmark[:100],
        f"{sum(run.converged for run in result.runs)} of {len(result.runs)}",
        "-" if result.minutes is None or result.metric else f"{result.minutes:.3f}",
        text.figure(result.samples_per_second),
        str(result.path),
        "; ".join(filter(None, remarks)),
    ]
