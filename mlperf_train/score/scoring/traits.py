"""Extract a run's traits: what its log says about its model, data, hyperparameters, target, precision and system."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from mlperf_train.mllog.records import Log, Record, is_number
from mlperf_train.rules.facts import scored_by_throughput
from mlperf_train.rules.findings import shown
from mlperf_train.rules.goals import is_users, stated_facts
from mlperf_train.rules.keys import describes_setup
from mlperf_train.rules.rulesets import is_ours
from mlperf_train.rules.settings import INCIDENTAL, LOGGED_AS_USED, MODEL_SIZES, PLACES
from mlperf_train.score.inputs.discovery import Group

# These fields of our own records are traits. None stands for all fields.
_FIELDS = {
    "model": None,
    "schedule": None,
    "quality_targets": None,
    "devices": ("name", "count", "memory_gib"),
    "host": ("nodes", "devices", "processor", "threads", "memory_gib"),
    "software": ("mlperf_train", "torch"),
    "data_loader": ("decoder",),
}
_NO_HYPERPARAMETER = re.compile(
    r"(devices|host|software|data_loader|scoring|quality_targets)\.|data_fingerprint|starting_weights|submission_platform"
    r"|(quality_target|(train|eval)_samples|number_of_(nodes|ranks)|accelerators_per_node)$"
)
_NOT_STATED = re.compile(r"|unknown|n/a|.*placeholder")
_MEMORY_TOLERANCE = 0.1  # Identical machines may reserve different amounts.
_WORK = MODEL_SIZES | {"IMAGE_SIZE", "SEQ_LENGTH", "MAX_SEQ_LENGTH", "max_sequence_length"}
_WORK |= {"model", "num_layers", "num_heads", "hidden_size", "ffn_hidden_size"}


class Trait(msgspec.Struct, frozen=True):
    value: Any
    line: int | None  # None for a setting of the resolved config.
    declared: bool = False  # Whether a user's loop logged it as a hyperparameter.


Traits = dict[str, Trait]


def traits_of(group: Group) -> list[Traits]:
    found = [dict(_logged(log, group.benchmark)) for log in group.logs]
    fingerprints = [log.first("data_fingerprint") for log in group.logs]
    unverified = any(record and not _is_verified(record) for record in fingerprints)
    listed = all(_listing(record) for record in fingerprints if record)
    ignored = INCIDENTAL | LOGGED_AS_USED | (set() if unverified and not listed else PLACES - {"MODEL"})
    needs_configs = not all(log.first("settings") for log in group.logs)
    for traits, log, fingerprint in zip(found, group.logs, fingerprints, strict=True):
        if fingerprint and _is_verified(fingerprint):
            traits["data_fingerprint"] = Trait(fingerprint.value, fingerprint.line)
        if fingerprint and unverified and (listing := _listing(fingerprint)):
            traits["data_fingerprint (names and sizes)"] = Trait(listing, fingerprint.line)
        if needs_configs and (config := group.configs.get(log.path)):
            traits |= {name: Trait(text or None, None) for name, text in config.settings.items() if name not in ignored}
    if is_users(group.benchmark):
        _add_users_traits(found, group)
    return found


def _add_users_traits(found: list[Traits], group: Group) -> None:
    """Add the goal. A hyperparameter that only some runs declare is a difference too."""
    declared = {name: None for traits in found for name, trait in traits.items() if trait.declared}
    for traits, log in zip(found, group.logs, strict=True):
        if facts := stated_facts(log, group.benchmark):
            line = log.all("scoring")[0].line
            traits["scoring.metric"] = Trait(facts.metric, line)
            traits["scoring.higher_is_better"] = Trait(facts.higher_is_better, line)
        if log.first("init_stop"):
            traits |= {name: Trait(None, None, declared=True) for name in declared if name not in traits}


def same(name: str, first: Any, second: Any) -> bool:
    """Compare two values loosely: 8, 8.0 and "8" are equal, and so are a number's float32 and float64 forms."""
    if first == second:
        return True
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(same(name, *pair) for pair in zip(first, second, strict=True))
    first, second = _normalised(name, first), _normalised(name, second)
    if not (is_number(first) and is_number(second)):
        return bool(first == second or repr(first) == repr(second))  # NaN does not equal itself.
    if name.endswith("memory_gib"):
        return math.isclose(first, second, rel_tol=_MEMORY_TOLERANCE, abs_tol=1)
    return math.isclose(first, second, rel_tol=0 if first % 1 == second % 1 == 0 else 1e-6)


def differing_traits(first: Mapping[str, Trait], second: Mapping[str, Trait]) -> list[str]:
    """Return the names of the traits that both state, with different values."""
    return [name for name in first if name in second and not same(name, first[name].value, second[name].value)]


def differing_hyperparameters(first: Mapping[str, Trait], second: Mapping[str, Trait]) -> list[str]:
    """Leave out the system, the data and the goal, and add what only one side's loop declares."""
    alone = [name for one, other in ((first, second), (second, first)) for name in one if name not in other]
    both = {**second, **first}
    names = differing_traits(first, second) + [n for n in alone if both[n].declared and both[n].value is not None]
    return [name for name in names if both[name].declared or not _NO_HYPERPARAMETER.match(name)]


def changes_the_work(name: str) -> bool:
    """Return whether this trait changes the cost of a sample."""
    return name.partition(".")[0] in _WORK


def is_private(name: str, value: Any) -> bool:
    return name in PLACES or "/" in repr(value)


def trait_text(name: str, value: Any) -> str:
    """Format a value for a message. Paths and URLs are hidden, since messages may be published."""
    if value is None:
        return "the default"
    if is_private(name, value):
        return "a path or URL"
    return shown(int(value) if isinstance(value, float) and value.is_integer() else value)


def _logged(log: Log, benchmark: str) -> Iterator[tuple[str, Trait]]:
    fields = _FIELDS | ({"data_loader": None} if scored_by_throughput(benchmark) else {})
    started = False
    for record in log.firsts():
        key = record.key
        started = started or key == "run_start"
        if record.metadata.get("hyperparameter") is True and key != "seed":
            yield key, Trait(record.value, record.line, declared=True)
        elif key == "settings" and is_ours(log) and isinstance(record.value, dict):
            yield from ((name, Trait(value, record.line)) for name, value in record.value.items())
        elif key in fields and isinstance(record.value, dict):
            stated = (name for name in fields[key] or record.value if name in record.value)
            yield from ((f"{key}.{name}", Trait(record.value[name], record.line)) for name in stated)
        elif key == "submission_platform" and isinstance(record.value, str):
            yield from _platform(record)
        elif describes_setup(key) and _is_stated(record.value) and not (started and _is_measurement(log, key)):
            yield key, Trait(record.value, record.line)


def _platform(record: Record) -> Iterator[tuple[str, Trait]]:
    """NVIDIA's code logs `<nodes>x<name>`, and many leave its placeholder for the name."""
    if _is_stated(record.value):
        yield record.key, Trait(record.value, record.line)
    if nodes := re.match(r"(\d{1,9})x", record.value):
        yield f"{record.key} (nodes)", Trait(int(nodes[1]), record.line)


def _is_measurement(log: Log, key: str) -> bool:
    """Return whether a key logged after run_start is a measurement. Many logs report progress as train_samples."""
    first, *others = (record.value for record in log.all(key))
    return any(value != first for value in others) or (key == "train_samples" and log.precedes("eval_accuracy", key))


def _is_stated(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and _NOT_STATED.fullmatch(value.strip().lower()))


def _is_verified(fingerprint: Record) -> bool:
    return fingerprint.metadata.get("verified") is True


def _listing(fingerprint: Record) -> Any:
    """Return the digest of the files' names and sizes, which is the fingerprint until `prepare` has read the data."""
    return fingerprint.metadata.get("listing") if _is_verified(fingerprint) else fingerprint.value


def _normalised(name: str, value: Any) -> Any:
    if isinstance(value, str) and name not in PLACES and not name.startswith(("data_fingerprint", "starting_weights")):
        with suppress(ValueError):
            return float(value)
        value = {"true": True, "false": False}.get(value := value.strip().lower(), value or None)
    return int(value) if isinstance(value, bool) else value
