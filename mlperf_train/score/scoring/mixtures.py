"""Runs that differ in what they trained, how, or on what, and so make no score together."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, listed, warning
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.published.mixtures import PUBLISHED_MIXTURES
from mlperf_train.score.scoring.traits import Trait, Traits, same, spelt, traits_of

_Kinds = list[list[tuple[Log, Trait]]]  # For each value of a trait, the logs that have it.

_ALWAYS_THE_SAME = ("global_batch_size", "quality_target", "data_fingerprint")


def mixed_runs(group: Group, spoiled: Collection[Path] = ()) -> Iterator[Finding]:
    """One finding for each way in which the runs fall apart, with all the traits that part them so.

    The `spoiled` runs have broken a rule, often by the very value that differs, and their times are in no mean.
    """
    traits = [
        {name: trait for name, trait in stated.items() if log.path not in spoiled or name.startswith(_ALWAYS_THE_SAME)}
        for log, stated in zip(group.logs, traits_of(group), strict=True)
    ]
    splits: dict[object, dict[str, _Kinds]] = defaultdict(dict)
    for name in dict.fromkeys(name for each in traits for name in each):
        if len(kinds := _kinds(name, group.logs, traits)) > 1:
            splits[tuple(tuple(log.path for log, _ in kind) for kind in kinds)][name] = kinds
    for names in splits.values():
        first = min(names, key=lambda name: not name.startswith(_ALWAYS_THE_SAME))
        further = [name for name in names if name != first]
        log, trait = min(names[first], key=len)[0]
        message = _difference(first, names[first]) + f", and in {listed(further)}" * bool(further)
        if not first.startswith(_ALWAYS_THE_SAME) and _is_published(group):
            yield warning("mixed-runs", log.path, trait.line, f"{message}; MLCommons has published them as one result")
        else:
            yield error("mixed-runs", log.path, trait.line, f"{message}; expected one: score them apart", NO_SCORE)
    yield from _divisions(group.logs)


def _divisions(logs: Sequence[Log]) -> Iterator[Finding]:
    """The same training under two labels keeps its score."""
    key = "submission_division"
    stated = [{key: Trait(record.value, record.line)} if (record := log.first(key)) else {} for log in logs]
    if len(kinds := _kinds(key, logs, stated)) > 1:
        log, trait = min(kinds, key=len)[0]
        yield error("mixed-runs", log.path, trait.line, f"{_difference(key, kinds)}; expected one", UNCHANGED)


def _kinds(name: str, logs: Sequence[Log], traits: Sequence[Traits]) -> _Kinds:
    kinds: _Kinds = []
    for log, stated in zip(logs, traits, strict=True):
        if trait := stated.get(name):
            if kind := next((kind for kind in kinds if same(name, kind[0][1].value, trait.value)), None):
                kind.append((log, trait))
            else:
                kinds.append([(log, trait)])
    return kinds


def _difference(name: str, kinds: _Kinds) -> str:
    found = (f"{spelt(name, kind[0][1].value)} in {listed([log.path.name for log, _ in kind])}" for kind in kinds)
    return f"the runs differ in {name} ({'; '.join(found)})"


def _is_published(group: Group) -> bool:
    starts = [record.time_ms for log in group.logs if (record := log.first("run_start"))]
    return group.published or round(sum(starts)) in PUBLISHED_MIXTURES
