"""Read and write the table of published results. The rounds in a user's own table override the shipped ones."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from mlperf_train.errors import InputError, reading
from mlperf_train.host.accelerators import accelerator_model
from mlperf_train.mllog.records import is_number
from mlperf_train.rules.findings import shown
from mlperf_train.score.entries import OF_SCORED_SETS, Entry, round_number

SHIPPED = Path(__file__).with_name("table.json")
TABLE_VARIABLE = "MLPERF_TRAIN_PUBLISHED"
FORMAT = "mlperf-train published results 1"
_FIGURES = [field.name for field in fields(Entry) if field.name not in ("name", "round", *OF_SCORED_SETS)]
_SPELLINGS: dict[str, Callable[[str], str]] = {"benchmark": str.lower, "division": str.lower}
_SPELLINGS |= {"accelerator": accelerator_model}
_DIGITS = 7
_MAX_TABLE_BYTES = 50 * 10**6


@dataclass(frozen=True)
class Round:
    name: str
    source: str
    commit: str | None
    left_out: dict[str, str]  # The reason for each set's folder that has no entry.
    entries: list[Entry]


def read_table(own: Path | None = None) -> list[Round]:
    """Return the rounds, oldest first."""
    path = own or os.environ.get(TABLE_VARIABLE)
    rounds = {each.name: each for each in (*_shipped(), *(read_file(Path(path)) if path else ()))}
    return sorted(rounds.values(), key=lambda each: round_number(each.name))


@cache
def _shipped() -> tuple[Round, ...]:
    return tuple(read_file(SHIPPED))


def all_entries(rounds: Iterable[Round]) -> list[Entry]:
    return [entry for each in rounds for entry in each.entries]


def submitter_and_system(entry: Entry) -> list[str]:
    return entry.name.split("/")[1:3]


def named(entries: Sequence[Entry], name: str) -> list[Entry]:
    """Look up round/submitter/system, with or without the benchmark. A path in a results repository works too."""
    parts = [part for part in name.lower().removeprefix("training_results_").split("/") if part not in ("", "results")]
    if found := [entry for entry in entries if len(parts) > 2 and entry.name.lower().split("/")[: len(parts)] == parts]:
        return found
    close = difflib.get_close_matches(name[:200], [entry.name for entry in entries], 1, 0.8)
    hint = f"did you mean {close[0]}?" if close else "`mlperf-score published` lists those"
    raise InputError(f"{name} is neither a path nor a published entry; {hint}")


def peers(entries: Sequence[Entry], current_name: str) -> list[Entry]:
    """Return the closed-division results of a benchmark. The open division may change the model."""
    return [entry for entry in entries if entry.current_name == current_name and entry.division == "closed"]


def nearest_round(entries: Sequence[Entry], wanted: str | None) -> list[Entry]:
    """Keep one round, since software gets faster with each: the last up to `wanted`, or else the first after it."""
    rounds = {round_number(entry.round) for entry in entries}
    earlier = [each for each in rounds if not wanted or each <= round_number(wanted)]
    chosen = max(earlier) if earlier else min(rounds, default=None)
    return [entry for entry in entries if round_number(entry.round) == chosen]


def table_text(rounds: Iterable[Round]) -> str:
    """Return JSON with one line for each entry, so that diffs are readable."""

    def line(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    def row(entry: Entry) -> str:
        values = (getattr(entry, name) for name in _FIGURES)
        rounded = (float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value for value in values)
        return line([*submitter_and_system(entry), *rounded])

    def block(each: Round) -> str:
        head = {"round": each.name, "source": each.source, "commit": each.commit, "left_out": each.left_out}
        return line(head)[:-1] + ',"rows":[\n' + ",\n".join(map(row, each.entries)) + "]}"

    head = line({"format": FORMAT, "columns": ["submitter", "system", *_FIGURES]})
    return head[:-1] + ',"rounds":[\n' + ",\n".join(map(block, rounds)) + "]}\n"


def read_file(path: Path) -> list[Round]:
    with reading(path):
        if path.stat().st_size > _MAX_TABLE_BYTES:
            raise ValueError("it is larger than 50 MB")
        table = json.loads(path.read_bytes())
        if not isinstance(table, dict) or table.get("format") != FORMAT:
            raise ValueError("it is not a table from `mlperf-score published --rebuild`")
        try:
            return [_round(each, _part(table, "columns", list)) for each in _part(table, "rounds", list)]
        except KeyError as key:
            raise ValueError(f"it lacks {key}") from None


def _part(stored: object, key: str, kind: type) -> Any:
    if not isinstance(stored, dict):
        raise ValueError(f"it has {shown(stored)} in the place of a round")
    if not isinstance(stored[key], kind):
        raise ValueError(f"it has {key} = {shown(stored[key])}; expected a {kind.__name__}")
    return stored[key]


def _round(stored: dict[str, Any], columns: list[str]) -> Round:
    name, kinds = str(_part(stored, "round", object)), get_type_hints(Entry)
    if not re.fullmatch(r"v\d{1,3}\.\d{1,3}", name):
        raise ValueError(f"{shown(name)} is not a round, such as v5.0")
    entries = []
    for number, values in enumerate(_part(stored, "rows", list), 1):
        if not isinstance(values, list) or len(values) != len(columns):
            raise ValueError(f"row {number} of {name} is not a list of {len(columns)} values, one for each column")
        row = dict(zip(map(str, columns), values, strict=True))
        row |= {key: spell(row[key].strip()) for key, spell in _SPELLINGS.items() if isinstance(row[key], str)}
        title = f"{name}/{row['submitter']}/{row['system']}/{row['benchmark']}"
        for figure in _FIGURES:
            if not _is_valid(figure, row[figure], get_args(kinds[figure]) or (kinds[figure],)):
                raise ValueError(f"{title} has {figure} = {shown(row[figure])}")
        entries.append(Entry(title, name, **{figure: row[figure] for figure in _FIGURES}))
    return Round(name, str(stored["source"]), stored["commit"], _part(stored, "left_out", dict), entries)


def _is_valid(figure: str, value: object, kinds: tuple[type, ...]) -> bool:
    if not is_number(value) or str in kinds:
        return isinstance(value, kinds) and not isinstance(value, int | float) and (figure, value) != ("minutes", None)
    if figure in ("deviation", "evaluation_share"):
        return 0 <= value < (1 if figure == "evaluation_share" else 100)
    return value > 0 and (float in kinds or isinstance(value, int))
