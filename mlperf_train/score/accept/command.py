"""The options and output of `mlperf-score accept`."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from mlperf_train.score.accept.bench import accept_bench
from mlperf_train.score.accept.verdict import Criteria, Verdict, accept
from mlperf_train.score.entries import Entry, entry_of, entry_of_bench, hardware_name
from mlperf_train.score.inputs.bench import read_bench
from mlperf_train.score.inputs.discovery import Group
from mlperf_train.score.published.table import all_entries, named, read_table
from mlperf_train.score.sets import groups_under, result_set, score
from mlperf_train.score.subcommand import RESULT_HELP, add_common_options, add_hardware_options, json_or_text
from mlperf_train.score.text import figure


def add_options(parser: ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 every set passes; 1 one fails, or cannot be judged; 2 wrong usage."
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="logs, of which one run is enough, or a file from `bench --json`"
    )
    parser.add_argument("--baseline", type=_non_empty, metavar="RESULT", help=f"compare with: {RESULT_HELP}")
    slowdown = "the slowdown that still passes (default: 5%%, or 10%% against an interpolated rate)"
    parser.add_argument("--tolerance", type=_fraction, metavar="FRACTION", help=slowdown)
    round_help = "the round to compare with (default: the latest up to the logs' ruleset)"
    add_hardware_options(parser, round_help, " (default: from the logs or the system file)")
    add_common_options(parser)


def run(parser: ArgumentParser, arguments: Namespace) -> tuple[str, bool]:
    if arguments.baseline and arguments.round:
        parser.error("--round selects published results, so it cannot be combined with --baseline")
    hardware = arguments.accelerator, arguments.accelerators
    options = bool(arguments.baseline), arguments.tolerance, arguments.round, *hardware
    by_vendors = not (arguments.baseline and os.path.lexists(arguments.baseline))
    candidates = _candidates(arguments, by_vendors)

    def criteria(*own: Path) -> Criteria:
        return Criteria(candidates({path.resolve() for path in own}), *options, by_vendors)

    benches = {path: read_bench(Path(path)) for path in arguments.paths}
    logs = [path for path, bench in benches.items() if not bench]
    results = score(*logs, ruleset=arguments.ruleset) if logs else []
    verdicts = [accept(result, criteria(*(run.file for run in result.runs))) for result in results]
    verdicts += [accept_bench(entry_of_bench(bench), criteria(Path(path))) for path, bench in benches.items() if bench]
    passed = all(verdict.passed for verdict in verdicts)
    lines = (line for verdict in verdicts for line in _lines(verdict))
    return json_or_text(arguments, {"passed": passed, "sets": list(map(asdict, verdicts))}, lines), passed


def _candidates(arguments: Namespace, by_vendors: bool) -> Callable[[set[Path]], list[Entry]]:
    """Return a function that lists the entries to compare a set with, leaving out the set's own files."""
    if by_vendors:
        table = all_entries(read_table(arguments.table))
        entries = named(table, arguments.baseline) if arguments.baseline else table
        return lambda _: entries
    if bench := read_bench(baseline := Path(arguments.baseline)):
        return lambda own: [] if baseline.resolve() in own else [entry_of_bench(bench)]

    def entry(group: Group) -> Entry:
        return entry_of(result_set(group, arguments.ruleset, strict=False))

    sets = [(group, entry(group)) for group in groups_under([baseline])]

    def without(own: set[Path]) -> list[Entry]:
        return [
            whole if len(logs) == len(group.logs) else entry(replace(group, logs=logs))
            for group, whole in sets
            if (logs := [log for log in group.logs if log.path.resolve() not in own])
        ]

    return without


def _non_empty(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the value is empty; is a shell variable unset?")
    return text


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (fraction := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) < 1:
            return fraction
    raise ArgumentTypeError(f"{text} is not a fraction below 100%: write it as 5% or 0.05")


def _lines(verdict: Verdict) -> Iterator[str]:
    word = "PASS" if verdict.passed else "FAIL" if verdict.judged else "NOT JUDGED"
    yield f"{word}  {verdict.benchmark} in {verdict.path}: {verdict.reason}"
    if verdict.comparators:
        scope = "with" if verdict.includes_evaluation else "without"
        hardware = hardware_name(verdict.accelerator, verdict.accelerators)
        measured = verdict.measured or f"{scope} evaluation"
        yield f"  {figure(verdict.samples_per_second):>12}  samples/s on {hardware}, {measured}"
        method = f"the median of {len(verdict.comparators)}"
        if sizes := verdict.interpolated_between:
            method = f"interpolated between the entries on {sizes[0]} and {sizes[1]}, whose rates are scaled below"
        yield f"  {figure(verdict.expected_samples_per_second):>12}  expected: {method}"
    for each in sorted(verdict.comparators, key=lambda each: -each.samples_per_second):
        batch = f", batch {each.global_batch_size:,.10g}" if each.global_batch_size else ""
        yield f"  {figure(each.samples_per_second):>12}    {each.name}{batch}"
    yield from (f"  warning: {warning}" for warning in verdict.warnings)
