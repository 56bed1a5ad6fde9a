"""The commands of `mlperf-score` that go beyond a score: their options, and what they print."""

import json
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from mlperf_train.errors import InputError
from mlperf_train.host.writing import write_file
from mlperf_train.rules.rulesets import parse_version
from mlperf_train.rules.samples import present_name
from mlperf_train.score import accept, compare
from mlperf_train.score.accelerators import accelerator_model
from mlperf_train.score.discovery import Group
from mlperf_train.score.entries import Entry, entry_of, round_number, without_traits
from mlperf_train.score.pack import tree
from mlperf_train.score.published import listing, rebuild, table
from mlperf_train.score.results import ResultSet
from mlperf_train.score.sets import groups_under, result_set, score
from mlperf_train.score.skipped import Skipped
from mlperf_train.score.text import one_line
from mlperf_train.score.writing import check_replaceable

Outcome = tuple[str, bool]  # What to print, and whether all is well.

_RESULT = "logs, or a published entry such as v5.0/NVIDIA/tyche_ngpu8_ngc25.04_nemo/llama2_70b_lora"


def run(name: str, purpose: str, argv: list[str], skipped: list[Skipped]) -> Outcome:
    parser = ArgumentParser(prog=f"mlperf-score {name}", description=purpose[0].upper() + purpose[1:])
    commands = {"compare": _compare, "accept": _accept, "published": _published, "report": _report, "pack": _pack}
    act = commands[name](parser)
    if name != "published":
        parser.add_argument("--ruleset", type=parse_version, metavar="VERSION", help="of the logs; by default inferred")
    if name != "pack":
        parser.add_argument("--table", type=Path, metavar="FILE", help="more published rounds, from --rebuild")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return act(parser.parse_intermixed_args(argv, Namespace(skipped=skipped)))


def _compare(parser: ArgumentParser) -> Callable[[Namespace], Outcome]:
    parser.add_argument("a", metavar="A", help=_RESULT)
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("--benchmark", metavar="NAME", help="which one, where both hold several")

    def act(given: Namespace) -> Outcome:
        sides = [_entries(name, given) for name in (given.a, given.b)]
        if given.benchmark:
            wanted = present_name(given.benchmark.lower(), None)
            sides = [[each for each in side if wanted in (each.present_name, each.benchmark)] for side in sides]
            if not all(sides):
                raise InputError(f"{given.b if sides[0] else given.a} holds no {given.benchmark}")
        found = compare.compare(*compare.matching_pair(*sides))
        return _shown(given, asdict(found, dict_factory=without_traits), compare.as_lines(found)), True

    return act


def _accept(parser: ArgumentParser) -> Callable[[Namespace], Outcome]:
    parser.epilog = "Exit status: 0 every set passes; 1 one fails, or cannot be judged; 2 wrong usage."
    parser.add_argument("paths", nargs="+", metavar="PATH", help="logs; one run is enough")
    parser.add_argument("--baseline", type=_given, metavar="RESULT", help=f"judge against this instead: {_RESULT}")
    parser.add_argument(
        "--tolerance",
        type=_share,
        default=accept.TOLERANCE,
        metavar="SHARE",
        help="how much slower may pass (default: 5%%)",
    )
    _add_hardware(
        parser, "by default, the latest up to the logs' ruleset", "; by default, from the logs or system file"
    )

    def act(given: Namespace) -> Outcome:
        if given.baseline and given.round:
            parser.error("--round chooses among published results, and does not go with --baseline")
        options = bool(given.baseline), given.tolerance, given.round, given.accelerator, given.accelerators
        candidates, results = _candidates(given), score(*given.paths, ruleset=given.ruleset)
        verdicts = [accept.accept(result, accept.Criteria(candidates(result), *options)) for result in results]
        passed = all(verdict.passed for verdict in verdicts)
        lines = (line for verdict in verdicts for line in accept.as_lines(verdict))
        return _shown(given, {"passed": passed, "sets": list(map(asdict, verdicts))}, lines), passed

    return act


def _candidates(given: Namespace) -> Callable[[ResultSet], list[Entry]]:
    """What a set may be held against. A baseline's folder may hold the judged runs too, which must not count."""
    if not (given.baseline and os.path.lexists(given.baseline)):
        entries = _entries(given.baseline, given) if given.baseline else _table(given)
        return lambda _: entries

    def entry(group: Group) -> Entry:
        return entry_of(result_set(group, given.ruleset, strict=False))

    sets = [(group, entry(group)) for group in groups_under([Path(given.baseline)])]

    def without(judged: ResultSet) -> list[Entry]:
        own = {run.file.resolve() for run in judged.runs}
        return [
            whole if len(logs) == len(group.logs) else entry(replace(group, logs=logs))
            for group, whole in sets
            if (logs := [log for log in group.logs if log.path.resolve() not in own])
        ]

    return without


def _published(parser: ArgumentParser) -> Callable[[Namespace], Outcome]:
    parser.add_argument("words", nargs="*", metavar="WORD", help="parts of an entry's name")
    parser.add_argument("--benchmark", type=str.lower, metavar="NAME", help="as in the logs, such as llama2_70b_lora")
    parser.add_argument("--submitter", metavar="NAME", help="such as NVIDIA")
    parser.add_argument("--division", type=str.lower, choices=("closed", "open"), help="default: both")
    _add_hardware(parser, "such as v5.0")
    parser.add_argument("--format", type=str.lower, choices=("text", "json", "csv"), help="default: text")
    parser.add_argument("--rebuild", nargs="+", type=Path, metavar="CLONE", help="make a table from these repositories")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where --rebuild writes it")

    def act(given: Namespace) -> Outcome:
        if bool(given.rebuild) != bool(given.output):
            parser.error("--rebuild and -o go together")
        if given.json and given.format not in (None, "json"):
            parser.error(f"--json does not go with --format {given.format}")
        wanted = listing.Filter(**{field.name: getattr(given, field.name) for field in fields(listing.Filter)})
        if given.rebuild and any(vars(wanted).values()):
            parser.error("--rebuild takes whole rounds, and no filter")
        whole = _rebuild(given.rebuild, given.output) if given.rebuild else table.read_table(given.table)
        rounds = listing.chosen_rounds(whole, wanted)
        found = any(each.entries for each in rounds)
        if given.json or given.format in ("json", "csv"):
            return (listing.as_csv if given.format == "csv" else listing.as_json)(rounds), found
        lines = listing.summary(rounds) if given.rebuild else listing.as_lines(rounds)
        return "\n".join(map(one_line, lines if found else listing.why_none(whole, wanted))), found

    return act


def _rebuild(clones: list[Path], output: Path) -> list[table.Round]:
    check_replaceable(output, table.FORMAT)
    if len(set(map(rebuild.round_of_clone, clones))) < len(clones):
        raise InputError("--rebuild takes one clone for each round")
    rounds = {each.name: each for each in table.read_file(output)} if output.exists() and output.stat().st_size else {}
    rounds |= {each.name: each for each in map(rebuild.rebuild_round, clones)}
    ordered = sorted(rounds.values(), key=lambda each: round_number(each.name))
    write_file(output, table.table_text(ordered).encode())
    return ordered


def _report(parser: ArgumentParser) -> Callable[[Namespace], Outcome]:
    parser.epilog = "Exit status: 0 the page is written, whatever it shows; 2 wrong usage or nothing readable."
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="logs")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the page")

    def act(given: Namespace) -> Outcome:
        from mlperf_train.score.report import page  # Matplotlib takes a second to load.

        check_replaceable(given.output, page.SIGNATURE)
        sections = page.read_sections(given.paths, given.ruleset, _table(given))
        write_file(given.output, page.render(sections, given.skipped).encode(errors="backslashreplace"))
        written = {"path": str(given.output), "sets": len(sections)}
        return _shown(given, written, [f"wrote {given.output}, with {len(sections)} set(s)"]), True

    return act


def _pack(parser: ArgumentParser) -> Callable[[Namespace], Outcome]:
    parser.epilog = "Exit status: 0 the tree is written; 1 the runs cannot be submitted; 2 wrong usage."
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="logs; a set may span several folders")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the submitter's new folder")
    parser.add_argument("--system", type=Path, metavar="FILE", help="a system JSON, whole or in part")

    def act(given: Namespace) -> Outcome:
        packed = tree.pack(given.paths, given.output, given.system, given.ruleset)
        return _shown(given, asdict(packed), tree.as_lines(packed)), True

    return act


def _add_hardware(parser: ArgumentParser, about_round: str, default: str = "") -> None:
    parser.add_argument("--round", type=_round, help=about_round)
    parser.add_argument("--accelerator", type=accelerator_model, metavar="NAME", help=f"such as B200{default}")
    parser.add_argument("--accelerators", type=_count, metavar="N", help=f"how many of them{default}")


def _table(given: Namespace) -> list[Entry]:
    return table.all_entries(table.read_table(given.table))


def _entries(name: str, given: Namespace) -> list[Entry]:
    if os.path.lexists(name):
        return list(map(entry_of, score(name, ruleset=given.ruleset)))
    return table.named(_table(given), name)


def _shown(given: Namespace, content: dict[str, Any], lines: Iterable[str]) -> str:
    content = content | {"skipped": [each.fields() for each in given.skipped]}
    return json.dumps(content, indent=2) if given.json else "\n".join(map(one_line, lines))


def _given(text: str) -> str:
    if not text:
        raise ArgumentTypeError("it is empty, as from a variable that is not set")
    return text


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return share
    raise ArgumentTypeError(f"{text} is not a share below 100%: write it as 5% or 0.05")


def _round(text: str) -> str:
    if match := re.fullmatch(r"v?(\d+\.\d+)(\.0)?", text.strip().lower()):
        return f"v{match[1]}"
    raise ArgumentTypeError(f"{text} is not a round, such as v5.0")


def _count(text: str) -> int:
    if re.fullmatch(r"[1-9][0-9]{0,6}", text):
        return int(text)
    raise ArgumentTypeError(f"{text} is not a whole number from 1 to 9999999")
