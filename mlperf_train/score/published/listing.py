"""Filter the entries of the published table, and format them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlperf_train.rules.samples import current_name
from mlperf_train.score.entries import OF_SCORED_SETS, Entry
from mlperf_train.score.formats import csv_text
from mlperf_train.score.published.table import Round, all_entries, submitter_and_system
from mlperf_train.score.text import figure


@dataclass(frozen=True)
class Filter:
    words: Sequence[str] = ()
    round: str | None = None
    benchmark: str | None = None
    submitter: str | None = None
    accelerator: str | None = None
    accelerators: int | None = None
    division: str | None = None

    def keeps(self, entry: Entry) -> bool:
        named = all(word.lower() in f"{entry.name} {entry.accelerator}".lower() for word in self.words)
        return named and all(wanted.lower() == found.lower() for wanted, found in self.pairs(entry).values())

    def pairs(self, entry: Entry) -> dict[str, tuple[str, str]]:
        """Return the wanted value and the entry's value for each option that is set."""
        pairs = {
            "round": (self.round, entry.round),
            "benchmark": (self.benchmark and current_name(self.benchmark, None), entry.current_name),
            "submitter": (self.submitter, submitter_and_system(entry)[0]),
            "accelerator": (self.accelerator, entry.accelerator),
            "accelerators": (self.accelerators, entry.accelerators),
            "division": (self.division, entry.division),
        }
        return {name: (str(wanted), str(found)) for name, (wanted, found) in pairs.items() if wanted is not None}


def chosen_rounds(rounds: Sequence[Round], wanted: Filter) -> list[Round]:
    chosen = (each for each in rounds if wanted.round in (None, each.name))
    return [replace(each, entries=list(filter(wanted.keeps, each.entries))) for each in chosen]


def why_none(rounds: Sequence[Round], wanted: Filter) -> Iterator[str]:
    yield "no published entry matches"
    pairs = [wanted.pairs(entry) for entry in all_entries(rounds)]
    for name, (value, _) in pairs[0].items() if pairs else ():
        known = dict.fromkeys(each[name][1] for each in pairs if each[name][1] != "None")
        if value.lower() not in map(str.lower, known):
            yield f"the table has no {name} {value}, only {', '.join(sorted(known, key=str.lower))}"


def _rows(rounds: Sequence[Round]) -> Iterator[dict[str, Any]]:
    for each in rounds:
        for entry in each.entries:
            submitter, system = submitter_and_system(entry)
            figures = {name: value for name, value in vars(entry).items() if name not in OF_SCORED_SETS}
            yield figures | {"submitter": submitter, "system": system, "source": each.source, "commit": each.commit}


def as_json(rounds: Sequence[Round]) -> str:
    sources = [{"round": r.name, "source": r.source, "commit": r.commit, "left_out": r.left_out} for r in rounds]
    return json.dumps({"entries": list(_rows(rounds)), "rounds": sources}, indent=2)


def as_csv(rounds: Sequence[Round]) -> str:
    rows = list(_rows(rounds))
    return csv_text([*rows[:1], *(row.values() for row in rows)])  # The first row's keys are the header.


def as_lines(rounds: Sequence[Round]) -> Iterator[str]:
    if entries := all_entries(rounds):
        width = max(len(entry.hardware) for entry in entries)
        yield f"{'minutes':>9} {'samples/s':>12} {'batch':>8}  {'division':<8}  {'accelerators':<{width}}  entry"
        for e in sorted(entries, key=lambda entry: (entry.current_name, entry.minutes)):
            figures = f"{e.minutes:9.3f} {figure(e.samples_per_second):>12} {figure(e.global_batch_size):>8}"
            yield f"{figures}  {e.division or '-':<8}  {e.hardware:<{width}}  {e.name}"
    yield from summary(rounds)


def summary(rounds: Sequence[Round]) -> Iterator[str]:
    for each in rounds:
        counts = f"{len(each.entries)} entries; {len(each.left_out)} set(s) of the round left out"
        yield f"{each.name}: {counts}; from {each.source} at {each.commit or 'an unknown commit'}"
