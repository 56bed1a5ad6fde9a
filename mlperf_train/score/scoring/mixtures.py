"""Detect runs that cannot be scored together, because their model, data, settings or system differ."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mlperf_train.mllog.records import Log
from mlperf_train.rules.findings import NO_SCORE, UNCHANGED, Finding, error, listed, warning
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.published.mixtures import PUBLISHED_MIXTURES
from mlperf_train.score.scoring.traits import Trait, Traits, same, trait_text, traits_of

_Partition = list[list[tuple[Log, Trait]]]  # For each value of a trait, the logs that have it.

_ALWAYS_THE_SAME = ("global_batch_size", "quality_target", "data_fingerprint")


def mixed_runs(group: Group, invalid: Collection[Path] = ()) -> Iterator[Finding]:
    """Yield one finding for each way in which the runs split into groups, naming all the traits that split them so.

    The `invalid` runs broke a rule, often through the very value that differs, and their times enter no mean. They are
    compared only in the traits that must always be the same.
    """
    traits = [
        {name: trait for name, trait in stated.items() if log.path not in invalid or name.startswith(_ALWAYS_THE_SAME)}
        for log, stated in zip(group.logs, traits_of(group), strict=True)
    ]
    splits: dict[object, dict[str, _Partition]] = defaultdict(dict)
    for name in dict.fromkeys(name for each in traits for name in each):
        if len(parts := _partition(name, group.logs, traits)) > 1:
            splits[tuple(tuple(log.path for log, _ in part) for part in parts)][name] = parts
    for names in splits.values():
        first = min(names, key=lambda name: not name.startswith(_ALWAYS_THE_SAME))
        others = [name for name in names if name != first]
        log, trait = min(names[first], key=len)[0]
        message = _difference(first, names[first]) + f", and in {listed(others)}" * bool(others)
        if not first.startswith(_ALWAYS_THE_SAME) and _is_published(group):
            yield warning("mixed-runs", log.path, trait.line, f"{message}; MLCommons has published them as one result")
        else:
            yield error("mixed-runs", log.path, trait.line, f"{message}; expected one: score them separately", NO_SCORE)
    yield from _divisions(group.logs)


def _divisions(logs: Sequence[Log]) -> Iterator[Finding]:
    """Report runs that differ in their division. The set keeps its score, since only the label differs."""
    key = "submission_division"
    stated = [{key: Trait(record.value, record.line)} if (record := log.first(key)) else {} for log in logs]
    if len(parts := _partition(key, logs, stated)) > 1:
        log, trait = min(parts, key=len)[0]
        yield error("mixed-runs", log.path, trait.line, f"{_difference(key, parts)}; expected one", UNCHANGED)


def _partition(name: str, logs: Sequence[Log], traits: Sequence[Traits]) -> _Partition:
    parts: _Partition = []
    for log, stated in zip(logs, traits, strict=True):
        if trait := stated.get(name):
            for part in parts:
                if same(name, part[0][1].value, trait.value):
                    part.append((log, trait))
                    break
            else:
                parts.append([(log, trait)])
    return parts


def _difference(name: str, parts: _Partition) -> str:
    found = (f"{trait_text(name, part[0][1].value)} in {listed([log.path.name for log, _ in part])}" for part in parts)
    return f"the runs differ in {name} ({'; '.join(found)})"


def _is_published(group: Group) -> bool:
    starts = [record.time_ms for log in group.logs if (record := log.first("run_start"))]
    return group.published or round(sum(starts)) in PUBLISHED_MIXTURES
