"""Write a run's files into a submission. They are regenerated from their parsed contents, so no raw text is copied."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from mlperf_train.config.registry import settings_class
from mlperf_train.config.resolved import Resolved, config_header
from mlperf_train.mllog.records import Damage, Log, Record
from mlperf_train.rules.settings import PLACES
from mlperf_train.score.inputs.files import Files
from mlperf_train.score.pack.known import ALLOCATOR_OPTIONS, COUNTS, NAME, NUMBER, RecordFilter

_DAMAGED = ":::MLLOG damaged in the original\n"  # The copy of a damaged log must fail the same checks.
_TEXTS = dict.fromkeys(("DGXSYSTEM", "MLPERF_SUBMITTER", "MLPERF_RULESET"), NAME)
_TEXTS |= dict.fromkeys(("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"), ALLOCATOR_OPTIONS)
_TEXTS["NEIGHBOURS"] = COUNTS


def write_log(log: Log, target: Path, first_round: bool = False) -> None:
    """Write the records and mark the damage. `first_round` selects the only format that round 0.6's checker reads."""
    parts: list[Record | Damage] = [*log.records, *log.damage]
    with target.open("x", encoding="ascii") as copy:
        for part in sorted(parts, key=lambda part: part.line):
            copy.write(_DAMAGED if isinstance(part, Damage) else _line(part, first_round))


def _line(record: Record, first_round: bool) -> str:
    content = {"value": record.value, "metadata": record.metadata}
    if first_round:
        return f":::MLL {record.time_ms / 1000:.6f} {record.key}: {json.dumps(content)}\n"
    kind = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}.get(record.key.rpartition("_")[2], "POINT_IN_TIME")
    head = {"namespace": "", "time_ms": record.time_ms, "event_type": kind, "key": record.key}
    return f":::MLLOG {json.dumps(head | content)}\n"


def copy_power_logs(files: Files, source: Path, target: Path, known: RecordFilter) -> None:
    """Copy the logs of nodes and of switches, each numbered from 0 as the package checker requires."""
    for kind in ("node", "sw"):
        names = sorted((len(name), name) for name in files.listing(source).files if name.lower().startswith(kind))
        for number, (_, name) in enumerate(names):
            target.mkdir(parents=True, exist_ok=True)
            write_log(known.log(files.read_log(source / name)), target / f"{kind}_{number}.txt")


def write_config(config: Resolved, target: Path, log_name: str, family: str) -> None:
    header = config_header(config.version, family, log_name, target.name)
    target.write_text(header + public_exports(config.settings, family), encoding="utf-8")


def public_exports(settings: Mapping[str, str], family: str) -> str:
    """Export only numbers, choices and the submission's names. Paths to data and weights stay private."""
    private = private_settings(settings, family)
    names = [name for name in settings_class(family).names() if name in settings and name not in private]
    advice = f"# First export your own {', '.join(private)}.\n" * bool(private)
    exports = (f"export {name}={shlex.quote(settings[name])}\n" for name in names)
    return f"{advice}export BENCHMARK={family}\n{''.join(exports)}"


def private_settings(settings: Mapping[str, str], family: str) -> list[str]:
    choices = {item.name.upper(): item.metadata.get("choices", ()) for item in fields(settings_class(family))}
    return [name for name in choices if not _is_known(name, settings.get(name, ""), choices[name])]


def _is_known(name: str, value: str, choices: tuple[str, ...]) -> bool:
    return not value or value in choices or (name not in PLACES and bool(_TEXTS.get(name, NUMBER).fullmatch(value)))
